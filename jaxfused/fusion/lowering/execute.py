"""Runs a plan: its launches on an executor, and the rest as ordinary JAX."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._types import Aval, Operand, PyTree
from jaxfused.fusion.lowering import reductions, tables
from jaxfused.fusion.lowering.launch import run as run_launch
from jaxfused.fusion.lowering.order import Order, Tie, after_decoy
from jaxfused.fusion.planning import pipeline
from jaxfused.fusion.planning.axes import is_reshape
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import REDUCTIONS, Kind, Node, Value
from jaxfused.fusion.planning.plan import Launch, Plan, Stage
from jaxfused.fusion.planning.stacks import Stack
from jaxfused.fusion.planning.views import Layout
from jaxfused.internals import jaxprs, types

_MAX_DEPTH = 64  # Of the scalar work that is done for all leaves at once.


def _scalars(node: Node) -> list[Value]:
    return [v for v in node.inputs if not v.is_array]


def _type(value: Value) -> Hashable:
    """Equal for the values that one stack can hold."""
    if value.size == 1:
        return value.dtype
    spec = value.aval.sharding.spec
    return value.dtype, *((n, spec[i]) for i, n in enumerate(value.aval.shape) if n != 1)


def _without_unit_axes(value: Value) -> Value:
    """What a value was before it gained or lost axes of extent 1."""
    while value.node and is_reshape(value.node) and _type(value.node.inputs[0]) == _type(value):
        if value.node.inputs[0].is_array:
            break
        (value,) = value.node.inputs
    return value


def _bind(node: Node, *operands: Operand) -> list[jax.Array]:
    inputs = list(map(types.placed_as, operands, (var.aval for var in node.eqn.invars)))
    return list(map(types.as_bare, jaxprs.bind(node.eqn, inputs)))


class _Run:
    """The values so far, as tracers of the function that is being lowered."""

    def __init__(self, plan: Plan, args: Sequence[jax.Array], emulate: bool) -> None:
        # For a value that lies in a stack, it has the whole stack.
        self._env = env = dict(zip(plan.graph.inputs, map(types.as_bare, args), strict=True))
        self._in_stack = {x.layer: x for x in plan.stacks} | dict(plan.in_stack)
        self._latest = {stack: value for value, stack in self._in_stack.items()}
        self._copies: dict[Value, jax.Array] = {}
        self._emulate = emulate
        self._mesh = types.mesh_of([jax.core.ShapedArray((), bool), *map(jax.typeof, env.values())])
        self._subtotals: dict[Node, list[reductions.Subtotal]] = collections.defaultdict(list)
        self._stacks: dict[tuple[Value, ...], jax.Array] = {}
        self._overwritten: set[Value] = set()

    def read(self, value: Value) -> Operand:
        """A value. Scalars, and arrays made from scalars alone, are computed on demand."""
        assert value not in self._overwritten, "a buffer is read after a launch wrote over it"
        if value in self._in_stack:
            return self._copy_of(value)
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

    def _before_writes(self, results: PyTree, read: Iterable[Value]) -> PyTree:
        """Results that come from stacks. XLA would copy a stack that it may overwrite earlier."""
        due = [v for v in read if self._latest[self._in_stack[v]] is not v]
        if due := [v for v in due if v not in self._overwritten]:
            results, stacks = lax.optimization_barrier((results, [self._env[v] for v in due]))
            self._env.update(zip(due, stacks, strict=True))
        return results

    def _copy_of(self, value: Value) -> jax.Array:
        if value not in self._copies:
            stack = self._in_stack[value]
            assert stack.read, "a layer is used that the function does not read"
            (layer,) = _bind(stack.read, self._env[value], self.read(stack.number))
            self._copies[value] = self._before_writes(layer, [value])
        return self._copies[value]

    def held(self, value: Value) -> Operand:
        """A value or, if it lies in a stack, that stack."""
        return self._env[value] if value in self._in_stack else self.read(value)

    def hold(self, values: Iterable[Value], arrays: Iterable[Operand]) -> None:
        self._env.update(zip(values, arrays, strict=True))

    def result(self, value: Value, stack: Stack | None) -> Operand:
        """The value, or the stack of which it is to be the layer."""
        if stack is None or stack.write is None:
            return self.read(value)
        whole = self._env[self._latest[stack]]
        if value is self._latest[stack]:
            return whole
        return _bind(stack.write, whole, self.read(stack.number), self.read(value))[0]

    def node(self, node: Node) -> None:
        if node.kind is Kind.REDUCE:
            shares = [stack[run] for stack, run in self._subtotals[node]]
            total = reductions.finish(node, shares, list(map(self._squeezed, _scalars(node))))
            results = [tables.unsqueezed(total, node.outputs[0].aval.shape)]
        else:
            results = _bind(node, *map(self.read, node.inputs))
        self.hold(node.outputs, results)

    def _squeeze(self, x: jax.Array) -> jax.Array:
        return types.placed_as(x, types.on_mesh(jax.typeof(x), self._mesh)).squeeze()

    def _squeezed(self, value: Value) -> jax.Array:
        x = self.read(value)
        return self._squeeze(x if isinstance(x, jax.Array) else jnp.asarray(x, value.dtype))

    def _squeezed_work(self, node: Node, *operands: jax.Array) -> jax.Array:
        result, inputs = node.outputs[0].aval, []
        for x, aval in zip(operands, list[Aval](v.aval for v in node.eqn.invars), strict=True):
            # A constant that was traced without a mesh has one in a stack, and must then agree.
            like = result if aval.shape == result.shape else aval
            inputs.append(types.placed_as(tables.unsqueezed(x, aval.shape), types.bare(like)))
        return self._squeeze(jaxprs.bind(node.eqn, inputs)[0])

    def _work(self, value: Value) -> object:
        """What a scalar is made by, if that can be done to a stack as well."""
        node = value.node
        if node is None or (node.kind is not Kind.REDUCE and node.arrays):
            return None
        if node.kind is Kind.REDUCE:
            return fold_of(node), len(self._subtotals[node]), list(map(_type, _scalars(node)))
        dtypes = [v.dtype for v in node.inputs]
        if node.name in REDUCTIONS or (node.op and dtypes and node.op.accepts(dtypes, value.dtype)):
            shapes = [v.aval.shape for v in node.inputs if v.size != 1]
            return node.name, node.eqn.params, list(map(_type, node.inputs)), shapes
        return None

    def _stack(self, column: Sequence[Value], depth: int = 0) -> jax.Array:
        """A scalar of each leaf. Equal work, such as LAMB's trust ratio, is done on one stack."""
        column = tuple(map(_without_unit_axes, column))
        if column not in self._stacks:
            self._stacks[column] = self._make_stack(column, depth)
        return self._stacks[column]

    def _make_stack(self, column: tuple[Value, ...], depth: int) -> jax.Array:
        if len(set(column)) == 1:
            return lax.broadcast(self._squeezed(column[0]), [len(column)])
        work = self._work(column[0])
        if work is None or depth > _MAX_DEPTH or any(self._work(v) != work for v in column):
            return jnp.concatenate([self._squeezed(v)[None] for v in column])
        nodes = [v.node for v in column if v.node]
        operands = (_scalars(x) if x.kind is Kind.REDUCE else x.inputs for x in nodes)
        inputs = [self._stack(c, depth + 1) for c in zip(*operands, strict=True)]
        if nodes[0].kind is not Kind.REDUCE:
            return jax.vmap(functools.partial(self._squeezed_work, nodes[0]))(*inputs)
        columns = zip(*(self._subtotals[node] for node in nodes), strict=True)
        finish = jax.vmap(functools.partial(reductions.finish, nodes[0]))
        return finish(list(map(reductions.gather, columns)), inputs)

    def _stacks_of(self, column: list[tuple[Value, Layout]]) -> Iterator[tuple[jax.Array, Layout]]:
        for (_, layout), alike in itertools.groupby(column, lambda x: (_type(x[0]), x[1])):
            yield self._stack([value for value, _ in alike]), layout

    def _launch(self, launch: Launch) -> list[jax.Array]:
        """Returns the partial results of its reductions."""
        scalars = [list(self._stacks_of(column)) for column in launch.scalars]
        stacked = launch.program.stacked
        arrays = [
            list(map(self.held if i in stacked else self.read, column))
            for i, column in enumerate(launch.arrays)
        ]
        results = run_launch(launch, scalars, arrays, emulate=self._emulate)
        for store in launch.program.stores:
            if store.overwrites is not None:
                self._overwritten.update(launch.arrays[store.overwrites])
        read = (v for i in sorted(stacked) for v in launch.arrays[i])
        stored, partials = self._before_writes(results, read)
        self.hold(itertools.chain(*launch.stores), itertools.chain(*stored))
        return partials

    def tie(self, values: Tie) -> None:
        self.hold(values, lax.optimization_barrier(list(map(self.held, values))))

    def stage(self, stage: Stage, chain: Mapping[Value, Tie]) -> None:
        if stage.tied:
            self.tie(stage.tied)
        for node in stage.nodes:
            self.node(node)
        partials: list[jax.Array] = []
        for launch in stage.launches:
            partials += self._launch(launch)
            if launch.stores and (values := chain.get(launch.stores[0][0])):
                self.tie(values)
        for owner, subtotal in reductions.of_stage(stage.launches, partials):
            self._subtotals[owner].append(subtotal)


def execute(plan: Plan, order: Order, *args: jax.Array, emulate: bool) -> list[jax.Array]:
    """The results of the planned function. With `emulate`, the launches run in `jnp`."""
    run = _Run(plan, args, emulate)
    for values in order.first:
        run.tie(values)
    for stage in pipeline.stages(plan):
        run.stage(stage, order.chain)
    if last := order.largest:
        run.hold([last], [after_decoy(run.held(last), last, list(map(run.held, order.chain)))])
    stacks = {stack.result: stack for stack in plan.stacks}
    return [run.result(v, stacks.get(i)) for i, v in enumerate(plan.graph.outputs)]
