"""Runs a plan: its launches on an executor, and the rest as ordinary JAX."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused.fusion import subtotals
from jaxfused.fusion.classify import fold_of
from jaxfused.fusion.graph import Kind, Node, Value, before
from jaxfused.fusion.plan import Launch, Plan
from jaxfused.pallas import ops
from jaxfused.pallas.spec import Executor

_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_MAX_DEPTH = 64  # Of the scalar work that is done for all leaves at once.


def _bind(node: Node, inputs: Sequence[Any]) -> list[Any]:
    primitive = node.eqn.primitive
    with node.eqn.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(node.eqn.params))
    return result if primitive.multiple_results else [result]


def _scalars(node: Node) -> list[Value]:
    return [v for v in node.inputs if not v.is_array]


class _Run:
    def __init__(self, env: dict[Value, Any], executor: Executor) -> None:
        self._env = env
        self._executor = executor
        self._subtotals: dict[Node, list[subtotals.Subtotal]] = collections.defaultdict(list)
        self._vectors: dict[tuple[Value, ...], jax.Array] = {}
        self._overwritten: set[Value] = set()

    def read(self, value: Value) -> Any:
        """A value. Scalars, and arrays made from scalars alone, are computed on demand."""
        assert value not in self._overwritten, "a buffer is read after a launch wrote over it"
        todo = [value]  # Not by recursion: a chain of scalars can be as long as a tree is wide.
        while todo:
            node = todo[-1].node
            if node is None or todo[-1] in self._env:
                todo.pop()
                continue
            inputs = _scalars(node) if node.kind is Kind.REDUCE else node.inputs
            if missing := [v for v in inputs if v.node is not None and v not in self._env]:
                todo += missing
            else:
                self.node(node)
        return self._env.get(value, value.constant)

    def node(self, node: Node) -> None:
        if node.kind is Kind.REDUCE:
            shares = [row[run] for row, run in self._subtotals[node]]
            results = [subtotals.finish(node, shares, list(map(self.read, _scalars(node))))]
        else:
            results = _bind(node, list(map(self.read, node.inputs)))
        self._env.update(zip(node.outputs, results, strict=True))

    def _work(self, value: Value) -> Any:
        """What a scalar is made by, if that can be done to a vector as well."""
        node = value.node
        if node is None:
            return None
        if node.kind is Kind.REDUCE:
            return fold_of(node), len(self._subtotals[node]), len(_scalars(node))
        dtypes = [v.dtype for v in node.inputs if v.size == 1]
        if len(dtypes) == len(node.inputs) and ops.supports(node.name, dtypes, value.dtype):
            return node.name, node.eqn.params, dtypes
        return None

    def _vector(self, column: tuple[Value, ...], depth: int = 0) -> jax.Array:
        """A scalar for each leaf. Work that is the same for all, as a trust ratio, is done once."""
        column = tuple(before(value, *_RESHAPES) for value in column)
        if column not in self._vectors:
            self._vectors[column] = self._make_vector(column, depth)
        return self._vectors[column]

    def _make_vector(self, column: tuple[Value, ...], depth: int) -> jax.Array:
        first, work = column[0], self._work(column[0])
        if len(set(column)) == 1:
            return jnp.broadcast_to(jnp.asarray(self.read(first), first.dtype).ravel(), len(column))
        if work is None or depth > _MAX_DEPTH or any(self._work(v) != work for v in column):
            return jnp.concatenate([jnp.asarray(self.read(v), v.dtype).ravel() for v in column])
        nodes = [v.node for v in column if v.node]
        inputs = [self._vector(c, depth + 1) for c in zip(*map(_scalars, nodes), strict=True)]
        if nodes[0].kind is Kind.REDUCE:
            columns = zip(*(self._subtotals[node] for node in nodes), strict=True)
            return subtotals.finish(nodes[0], list(map(subtotals.gather, columns)), inputs)
        return _bind(nodes[0], inputs)[0]

    def launch(self, launch: Launch) -> None:
        program = launch.program
        scalars = [
            self._vector(tuple(column)) if len(column) > 1 else self.read(column[0])
            for column in launch.scalars
        ]
        arrays = [list(map(self.read, column)) for column in launch.arrays]
        stored, partials = self._executor(program, scalars, arrays)
        for store, values, results in zip(program.stores, launch.stores, stored, strict=True):
            self._env.update(zip(values, results, strict=True))
            if store.overwrites is not None:
                self._overwritten.update(launch.arrays[store.overwrites])
        for rows, array in zip(program.partials_rows.items(), partials, strict=True):
            for owner, subtotal in subtotals.of_launch(launch, *rows, array):
                self._subtotals[owner].append(subtotal)


def execute(plan: Plan, executor: Executor, *args: jax.Array) -> list[jax.Array]:
    """The results of the planned function."""
    run = _Run(dict(zip(plan.graph.inputs, args, strict=True)), executor)
    for stage in plan.stages:
        for node in stage.nodes:
            run.node(node)
        for launch in stage.launches:
            run.launch(launch)
    return list(map(run.read, plan.graph.outputs))
