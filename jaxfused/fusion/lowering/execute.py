"""Runs a plan: its launches on an executor, and the rest as ordinary JAX."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._types import Operand
from jaxfused.fusion.lowering import reductions
from jaxfused.fusion.lowering.launch import run as run_launch
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import Kind, Node, Value, before
from jaxfused.fusion.planning.plan import Launch, Plan, Stage
from jaxfused.internals import jaxprs, types

_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_MAX_DEPTH = 64  # Of the scalar work that is done for all leaves at once.


def _scalars(node: Node) -> list[Value]:
    return [v for v in node.inputs if not v.is_array]


class _Run:
    """The values so far, as tracers of the function that is being lowered."""

    def __init__(self, env: dict[Value, Any], emulate: bool) -> None:
        self._env = env
        self._emulate = emulate
        self._subtotals: dict[Node, list[reductions.Subtotal]] = collections.defaultdict(list)
        self._vectors: dict[tuple[Value, ...], jax.Array] = {}
        self._overwritten: set[Value] = set()

    def read(self, value: Value) -> Operand:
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
            results = [reductions.finish(node, shares, list(map(self.read, _scalars(node))))]
        else:
            traced = (var.aval for var in node.eqn.invars)
            inputs = list(map(types.placed_as, map(self.read, node.inputs), traced))
            results = list(map(types.as_bare, jaxprs.bind(node.eqn, inputs)))
        self._env.update(zip(node.outputs, results, strict=True))

    def _work(self, value: Value) -> object:
        """What a scalar is made by, if that can be done to a vector as well."""
        node = value.node
        if node is None:
            return None
        if node.kind is Kind.REDUCE:
            return fold_of(node), len(self._subtotals[node]), len(_scalars(node))
        dtypes = [v.dtype for v in node.inputs if v.size == 1]
        if len(dtypes) == len(node.inputs) and node.op and node.op.accepts(dtypes, value.dtype):
            return node.name, node.eqn.params, dtypes
        return None

    def _vector(self, column: tuple[Value, ...], depth: int = 0) -> jax.Array:
        """A scalar for each leaf. Equal work, such as LAMB's trust ratio, is done on one vector."""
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
            return reductions.finish(nodes[0], list(map(reductions.gather, columns)), inputs)
        return jaxprs.bind(nodes[0].eqn, inputs)[0]

    def _launch(self, launch: Launch) -> list[jax.Array]:
        """Returns the partial results of its reductions."""
        scalars = [
            self._vector(tuple(column)) if len(column) > 1 else self.read(column[0])
            for column in launch.scalars
        ]
        arrays = [list(map(self.read, column)) for column in launch.arrays]
        stored, partials = run_launch(launch, scalars, arrays, emulate=self._emulate)
        for store, values, results in zip(
            launch.program.stores, launch.stores, stored, strict=True
        ):
            self._env.update(zip(values, results, strict=True))
            if store.overwrites is not None:
                self._overwritten.update(launch.arrays[store.overwrites])
        return partials

    def stage(self, stage: Stage) -> None:
        for node in stage.nodes:
            self.node(node)
        partials = [array for launch in stage.launches for array in self._launch(launch)]
        for owner, subtotal in reductions.of_stage(stage.launches, partials):
            self._subtotals[owner].append(subtotal)


def execute(plan: Plan, *args: jax.Array, emulate: bool) -> list[jax.Array]:
    """The results of the planned function. With `emulate`, the launches run in `jnp`."""
    run = _Run(dict(zip(plan.graph.inputs, map(types.as_bare, args), strict=True)), emulate)
    for stage in plan.stages:
        run.stage(stage)
    return list(map(run.read, plan.graph.outputs))
