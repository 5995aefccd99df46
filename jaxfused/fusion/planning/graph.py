"""A jaxpr as a flat graph, with calls inlined, common subexpressions merged and dead code dropped.

An array here is a value of more than one element, unless `axes` finds that it is a statistic. Any
other is a scalar.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxfused import _intrinsics
from jaxfused._types import Atom, Aval, Equation, Jaxpr, Operand
from jaxfused.internals import jaxprs, types
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Operation

# Each reduction, and the primitive that does the same to a pair.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
MATRICES = "jaxfused_matrices"  # The primitive of `each_matrix`.
# XLA fuses nothing with these, so it too has their operands and results in memory.
UNFUSIBLE = {"dot_general", "conv_general_dilated", "sort", "while", "scan", MATRICES}


class Kind(enum.Enum):
    """Who runs a node. The kernels take MAP and REDUCE, and XLA takes the rest."""

    XLA = enum.auto()  # No kernel can do it.
    MAP = enum.auto()  # Elementwise over an array, or a broadcast to one, or a reshape of one.
    REDUCE = enum.auto()  # Folds its arrays along some axes or all, and its scalars with them.
    STATISTIC = enum.auto()  # Work on statistics alone.
    XLA_FUSION = enum.auto()  # A kernel could, but XLA fuses it with work that only XLA can do.
    UNPLACED = enum.auto()  # A kernel could, if its arrays were known to have equal shards.


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Aval
    node: "Node | None" = None
    constant: Any = None
    sharding: jax.sharding.NamedSharding | None = None  # As the kernels take it, on a mesh.
    size: int = dataclasses.field(init=False)
    is_array: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:  # Not properties, since planning reads them all the time.
        self.size = getattr(self.aval, "size", 0)
        self.is_array = self.size > 1

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def is_mapped(self) -> bool:
        return self.node is not None and self.node.kind is Kind.MAP


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An optimizer's fused `update` that was inlined."""

    outer: "Call | None"

    @property
    def nesting(self) -> list["Call"]:
        return [self, *(self.outer.nesting if self.outer else ())]


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    call: Call | None = None  # The innermost that it comes from.
    members: int = 1  # Of the `vmap`s around it, as far as they are known.
    kind: Kind = Kind.XLA
    name: str = dataclasses.field(init=False)
    op: Operation | None = dataclasses.field(init=False)  # If it is elementwise.

    def __post_init__(self) -> None:
        self.name, self.op = _intrinsics.name_of(self.eqn), ops.of(self.eqn)

    @property
    def arrays(self) -> list[Value]:
        if self.kind is Kind.STATISTIC:  # Its uniform operands are made on demand, as it is.
            return []
        return [v for v in self.inputs + self.outputs if v.is_array]

    @property
    def on_xla(self) -> bool:
        return self.kind not in (Kind.MAP, Kind.REDUCE)


@dataclasses.dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # Arrays that are computed from scalars alone, such as `zeros_like`. They belong to no leaf.
    uniform: set[Value] = dataclasses.field(default_factory=set)
    # The nodes that a kernel could do by their types, but should not, with the reason.
    refused: dict[Node, str] = dataclasses.field(default_factory=dict)


class UnionFind:
    """Disjoint sets of objects that are compared by identity."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = self._parents.get(parent, parent)  # Halves the path.
            item = self._parents[item]
        return item

    def union(self, a: Hashable, b: Hashable) -> None:
        self._parents[self.find(a)] = self.find(b)


def find_leaves(graph: Graph) -> UnionFind:
    """The arrays that form each leaf, with the kernels' nodes that work on them.

    A jaxpr has no trees. But elementwise work ties a parameter to its gradient and its moments.
    """
    leaves = UnionFind()
    for node in graph.nodes:
        tied = node.inputs[:1] if node.kind is Kind.REDUCE else () if node.on_xla else node.arrays
        for value in tied:  # A merged reduction spans leaves, and must not tie them.
            if value not in graph.uniform:
                leaves.union(node, value)
    return leaves


def before(value: Value, *names: str) -> Value:
    """What a value was before these primitives: `before(x, "reshape")` skips any reshapes."""
    while value.node and value.node.name in names:
        value = value.node.inputs[0]
    return value


def callee(eqn: Equation) -> Jaxpr:
    """The jaxpr that an equation does nothing but call, else None."""
    name = _intrinsics.name_of(eqn)
    is_kept = name == "jaxfused" and eqn.params["route"].implementation == "xla"
    return eqn.params[jaxprs.CALLS[name]] if name in jaxprs.CALLS and not is_kept else None


def _draws_without_a_key(eqn: Equation) -> bool:
    inside = (e for called in core.jaxprs_in_params(eqn.params) for e in jaxprs.equations(called))
    return any(e.primitive is lax.rng_uniform_p for e in (eqn, *inside))


# A rewrite gives an equation's results in other terms, or None to keep the equation.
Rewrite = Callable[["Builder", Any, list[Value]], list[Value] | None]


class Builder:
    """Adds equations as nodes. One that is there already gives its old results."""

    def __init__(self, rewrites: Mapping[str, Rewrite], members: int = 1) -> None:
        self.nodes: list[Node] = []
        self.rewrites = rewrites
        self._call: Call | None = None
        self._members = members
        self._traced: dict[Hashable, Any] = {}
        self._known: dict[Hashable, list[Value]] = {}
        self._scalars: dict[Hashable, Value] = {}

    def constant(self, value: Operand, aval: Aval) -> Value:
        fresh = Value(aval, constant=value)
        if fresh.size != 1 or not isinstance(fresh.dtype, np.dtype):
            return fresh
        return self._scalars.setdefault((aval, np.asarray(value, aval.dtype).tobytes()), fresh)

    def inline(self, called: Jaxpr, args: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.opened(called), getattr(called, "consts", ())
        env = dict(zip(jaxpr.invars, args, strict=True))
        env.update(
            (v, self.constant(c, v.aval)) for v, c in zip(jaxpr.constvars, consts, strict=True)
        )

        def read(atom: Atom) -> Value:
            return (
                self.constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]
            )

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self.add(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def add(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        if (called := callee(eqn)) is not None:
            outer = self._call, self._members
            if eqn.primitive.name == "jaxfused":
                route = eqn.params["route"]
                self._call = Call(self._call) if route.elements else self._call
                self._members = max(self._members, route.members)
            inlined = self.inline(called, inputs)
            self._call, self._members = outer
            return inlined
        rewrite = self.rewrites.get(eqn.primitive.name)
        results = rewrite(self, eqn, inputs) if rewrite else None
        return self.keep(eqn, inputs) if results is None else results

    def call(self, fn: Callable[..., Any], *args: Value) -> Value:
        """The result of a function that is written in `jnp`."""
        avals = tuple(v.aval for v in args)
        if (fn, avals) not in self._traced:
            with jax.sharding.use_abstract_mesh(mesh := types.mesh_of(avals)):
                placed = (types.on_mesh(types.bare(aval), mesh) for aval in avals)
                self._traced[fn, avals] = jax.make_jaxpr(fn)(*placed)
        (result,) = self.inline(self._traced[fn, avals], args)
        return result

    def keep(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        # Equations without inputs are not merged: `jnp.empty` and the like want their own buffer.
        merges = (inputs or ops.of(eqn) is ops.POSITION) and not _draws_without_a_key(eqn)
        key = (jaxprs.settings(eqn), *inputs) if merges else object()
        try:
            outputs = self._known.setdefault(key, [])
        except TypeError:  # A parameter is unhashable.
            outputs = []
        if not outputs:
            node = Node(eqn, inputs, outputs, self._call, self._members)
            outputs.extend(Value(v.aval, node) for v in eqn.outvars)
            self.nodes.append(node)
        return outputs


def live(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """The nodes that the outputs depend on, in order."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def build(jaxpr: Jaxpr, rewrites: Mapping[str, Rewrite], members: int = 1) -> Graph:
    """The graph of a pure closed jaxpr, with rewrites by the primitive's name."""
    builder = Builder(rewrites, members)
    inputs = [Value(aval) for aval in jaxpr.in_avals]
    outputs = builder.inline(jaxpr, inputs)
    return Graph(inputs, live(builder.nodes, outputs), outputs)
