"""A jaxpr as a flat graph: calls inlined, equal expressions merged, dead code dropped."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxfused.internals import jaxprs, types
from jaxfused.pallas.multi_tensor import ops

# Primitives that only call a jaxpr, and the parameter that holds it. A plan is made after
# differentiation and `vmap`, so custom rules and rematerialisation no longer matter.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jaxfused": "jaxpr",
}
# Calls that are one operation of the kernels, by the name of their function.
_OPERATIONS = {f"jaxfused_{name}": name for name in (*ops.BY_PLACE, "once")}


class Kind(enum.Enum):
    XLA = enum.auto()  # Stays ordinary JAX.
    MAP = enum.auto()  # Elementwise over an array.
    REDUCE = enum.auto()  # Folds every element of its inputs, arrays and scalars alike, into one.
    BESIDE_XLA = enum.auto()  # A kernel could do it, but XLA passes over its arrays anyway.
    UNPLACED = enum.auto()  # A kernel could do it, if it knew of equal shards to work on.


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Any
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


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    kind: Kind = Kind.XLA
    name: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.name = name_of(self.eqn)

    @property
    def arrays(self) -> list[Value]:
        return [v for v in self.inputs + self.outputs if v.is_array]

    @property
    def on_xla(self) -> bool:
        return self.kind not in (Kind.MAP, Kind.REDUCE)


@dataclasses.dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # The mapped values that are made from scalars alone. A launch needs an array to run over.
    uniform: set[Value] = dataclasses.field(default_factory=set)


def name_of(eqn: Any) -> str:
    name = eqn.primitive.name
    return _OPERATIONS.get(eqn.params["name"], name) if name == "jit" else name


def before(value: Value, *names: str) -> Value:
    """What a value was before these primitives."""
    while value.node and value.node.name in names:
        value = value.node.inputs[0]
    return value


def apart(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a call that the planner leaves whole, whatever the `implementation` around it."""

    def jaxfused_apart(*args: Any) -> Any:
        return fn(*args)

    return jax.jit(jaxfused_apart)


def is_apart(eqn: Any) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == "jaxfused_apart"


def callee(eqn: Any) -> Any:
    """The jaxpr that an equation does nothing but call, else None."""
    name = name_of(eqn)
    if name not in CALLS or (name == "jaxfused" and eqn.params["route"].implementation == "xla"):
        return None
    return None if is_apart(eqn) else eqn.params[CALLS[name]]


def _draws_without_a_key(eqn: Any) -> bool:
    inside = (e for called in core.jaxprs_in_params(eqn.params) for e in jaxprs.equations(called))
    return any(e.primitive is lax.rng_uniform_p for e in (eqn, *inside))


# A rewrite gives an equation's results in other terms, or None to keep the equation.
Rewrite = Callable[["Builder", Any, list[Value]], list[Value] | None]


class Builder:
    def __init__(self, rewrites: Mapping[str, Rewrite]) -> None:
        self.nodes: list[Node] = []
        self.rewrites = rewrites
        self._traced: dict[Hashable, Any] = {}
        self._known: dict[Hashable, list[Value]] = {}
        self._scalars: dict[Hashable, Value] = {}

    def constant(self, value: Any, aval: Any) -> Value:
        fresh = Value(aval, constant=value)
        if fresh.size != 1 or not isinstance(fresh.dtype, np.dtype):
            return fresh
        return self._scalars.setdefault((aval, np.asarray(value, aval.dtype).tobytes()), fresh)

    def inline(self, called: Any, args: Sequence[Value]) -> list[Value]:
        jaxpr, consts = getattr(called, "jaxpr", called), getattr(called, "consts", ())
        env = dict(zip(jaxpr.invars, args, strict=True))
        env.update(
            (v, self.constant(c, v.aval)) for v, c in zip(jaxpr.constvars, consts, strict=True)
        )

        def read(atom: Any) -> Value:
            return (
                self.constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]
            )

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self.add(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def add(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        if (called := callee(eqn)) is not None:
            return self.inline(called, inputs)
        rewrite = self.rewrites.get(eqn.primitive.name)
        results = rewrite(self, eqn, inputs) if rewrite else None
        return self.keep(eqn, inputs) if results is None else results

    def call(self, fn: Callable[..., Any], *args: Value) -> Value:
        """The result of a function that is written in `jnp`."""
        avals = tuple(v.aval for v in args)
        if (fn, avals) not in self._traced:
            self._traced[fn, avals] = jax.make_jaxpr(fn)(*map(types.bare, avals))
        (result,) = self.inline(self._traced[fn, avals], args)
        return result

    def keep(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        # Equations without inputs are not merged: `jnp.empty` and the like want their own buffer.
        merges = (inputs or name_of(eqn) == "position") and not _draws_without_a_key(eqn)
        key = (eqn.primitive, tuple(eqn.params.items()), eqn.ctx, *inputs) if merges else object()
        try:
            outputs = self._known.setdefault(key, [])
        except TypeError:  # A parameter is unhashable.
            outputs = []
        if not outputs:
            node = Node(eqn, inputs, outputs)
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


def build(jaxpr: Any, rewrites: Mapping[str, Rewrite]) -> Graph:
    """The graph of a pure closed jaxpr, with rewrites by the primitive's name."""
    builder = Builder(rewrites)
    inputs = [Value(aval) for aval in jaxpr.in_avals]
    outputs = builder.inline(jaxpr, inputs)
    return Graph(inputs, live(builder.nodes, outputs), outputs)


class Regions:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def of(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = self._parents.get(parent, parent)  # Halves the path.
            item = self._parents[item]
        return item

    def join(self, a: Hashable, b: Hashable) -> None:
        self._parents[self.of(a)] = self.of(b)
