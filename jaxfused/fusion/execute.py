"""Runs a plan: its launches on an executor, and the rest as ordinary JAX."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.fusion.graph import Kind, Node, Value
from jaxfused.fusion.plan import Launch, Plan
from jaxfused.pallas import tiling
from jaxfused.pallas.spec import Executor


def _subtotals(launch: Launch, partials: jax.Array) -> Iterator[tuple[Node, jax.Array]]:
    """Adds up the blocks of each run of leaves that belong to the same sums."""
    owners = list(zip(*launch.sums, strict=True))
    starts = [i for i, owner in enumerate(owners) if i == 0 or owner != owners[i - 1]]
    blocks = partials[:, None]
    if len(starts) > 1:
        # A masked sum, since a scatter-add on a GPU adds in whatever order its threads arrive.
        firsts = tiling.first_blocks(launch.sizes, tiling.choose(launch.program))
        edges = np.array([[firsts[i]] for i in (*starts, -1)], np.int32)
        block = jnp.arange(firsts[-1], dtype=jnp.int32)[None]
        blocks = jnp.where(((block >= edges[:-1]) & (block < edges[1:]))[None], blocks, 0)
    totals = blocks.sum(2)
    for run, start in enumerate(starts):
        for i, owner in enumerate(owners[start]):
            yield owner, totals[i, run].astype(owner.outputs[0].dtype)


class _Run:
    def __init__(self, env: dict[Value, Any], executor: Executor) -> None:
        self._env = env
        self._executor = executor
        self._subtotals: dict[Node, list[jax.Array]] = collections.defaultdict(list)
        self._overwritten: set[Value] = set()

    def read(self, value: Value) -> Any:
        assert value not in self._overwritten, "a buffer is read after a launch wrote over it"
        if value not in self._env:
            if value.node is None:
                return value.constant
            self.node(value.node)  # Made from scalars alone, so no launch stores it.
        return self._env[value]

    def node(self, node: Node) -> None:
        if node.kind is Kind.SUM:
            addends = [self.read(v) for v in node.inputs if not v.is_array]
            results = [functools.reduce(lax.add, self._subtotals.pop(node) + addends)]
        else:
            primitive, inputs = node.eqn.primitive, list(map(self.read, node.inputs))
            with node.eqn.ctx.manager:
                result = primitive.bind(*inputs, **primitive.get_bind_params(node.eqn.params))
            results = result if primitive.multiple_results else [result]
        self._env.update(zip(node.outputs, results, strict=True))

    def launch(self, launch: Launch) -> None:
        program = launch.program
        scalars, arrays = (
            [list(map(self.read, column)) for column in columns]
            for columns in (launch.scalars, launch.arrays)
        )
        stored, partials = self._executor(program, scalars, arrays)
        for store, values, results in zip(program.stores, launch.stores, stored, strict=True):
            self._env.update(zip(values, results, strict=True))
            if store.overwrites is not None:
                self._overwritten.update(launch.arrays[store.overwrites])
        if partials is not None:
            for owner, subtotal in _subtotals(launch, partials):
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
