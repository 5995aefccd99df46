"""Finds out, while a program is lowered, how XLA will shard a fused function's arrays.

On an Auto mesh the types do not say. But the program's arguments have shardings, and elementwise
work ties each gradient to its parameter and its state, so XLA will shard them alike.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.matrices import primitive as matrices
from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.graph import UnionFind
from jaxfused.fusion.planning.shards import Evidence, Hint, Placement
from jaxfused.internals import jaxprs, lowering
from jaxfused.internals.surroundings import Surroundings
from jaxfused.pallas.multi_tensor import ops

_IDENTITIES = "optimization_barrier", "device_put", "jaxfused_retype"
_Given = list[tuple[Any, Hint]]  # Variables, and what is known of them.


def _same_shape(a: Atom, b: Atom) -> bool:
    if isinstance(a, core.Literal) or isinstance(b, core.Literal):
        return False
    return getattr(a.aval, "shape", ()) == getattr(b.aval, "shape", ()) != ()


def _counterparts(eqn: Equation, jaxpr: Jaxpr) -> Iterator[tuple[Atom, Atom]]:
    """Each variable of an equation, and what it is called in a jaxpr that the equation runs."""
    yield from zip(reversed(eqn.invars), reversed(jaxpr.invars), strict=False)
    if len(eqn.outvars) == len(jaxpr.outvars):
        yield from zip(eqn.outvars, jaxpr.outvars, strict=True)


def _stated(
    variables: Sequence[Atom], shardings: Sequence[Any], evidence: Evidence, **options: bool
) -> _Given:
    hints = (shards.hint_from(sharding, evidence, **options) for sharding in shardings)
    return [(var, hint) for var, hint in zip(variables, hints, strict=False) if hint]


def _constraints(eqn: Equation) -> tuple[Sequence[Any], Sequence[Any]]:
    """The shardings to which an equation moves its operands, and those of its results."""
    match eqn.primitive.name:
        case "sharding_constraint":
            return [eqn.params["sharding"]], [eqn.params["sharding"]]
        case "device_put":
            return eqn.params["devices"], eqn.params["devices"]
        case "jit":
            return eqn.params["in_shardings"], eqn.params["out_shardings"]
        case "jaxfused_launch":
            return (), eqn.params["call"].shardings * len(eqn.params["call"].stored)
    return (), ()


class _Ties:
    """Which variables of a jaxpr are sharded alike, and what its own constraints say of them."""

    def __init__(self, jaxpr: Jaxpr, found: "_Found") -> None:
        self.alike, self.holds_fused = UnionFind(), False
        self._hints: _Given = []
        for eqn in jaxpr.eqns:
            name, (operands, results) = eqn.primitive.name, _constraints(eqn)
            hints = _stated(eqn.invars, operands, Evidence.WANTED)
            hints += _stated(eqn.outvars, results, Evidence.STATED)
            self._hints += hints
            if ops.of(eqn):
                self._join((v, eqn.outvars[0]) for v in eqn.invars)
            elif name in _IDENTITIES and not hints:
                self._join(zip(eqn.invars, eqn.outvars, strict=True))
            elif eqn.primitive is matrices.matrices_p:
                self._join(matrices.replacements(eqn))
            for inner in jaxprs.bodies(eqn):
                self.holds_fused |= name == "jaxfused" or found[inner].holds_fused
                if name != "shard_map":
                    self._look_into(eqn, inner, found, moved={id(var) for var, _ in hints})

    def _join(self, pairs: Iterator[tuple[Any, Any]]) -> None:
        for a, b in pairs:
            if _same_shape(a, b):
                self.alike.union(a, b)

    def _look_into(self, eqn: Equation, jaxpr: Jaxpr, found: "_Found", moved: set[int]) -> None:
        inner, first = found[jaxpr], dict[Hashable, Any]()
        pairs = [p for p in _counterparts(eqn, jaxpr) if _same_shape(*p) and id(p[0]) not in moved]
        self._join((ours, first.setdefault(inner.alike.find(its), ours)) for ours, its in pairs)
        hints = inner.hints([its for _, its in pairs], [])
        self._hints += [(ours, hint) for (ours, _), hint in zip(pairs, hints, strict=True) if hint]

    def hints(self, variables: Sequence[Atom], given: _Given) -> list[Hint | None]:
        """The strongest hint for each variable, with what is `given` from outside the jaxpr."""
        own: dict[Any, Hint | None] = {}
        tied: dict[Hashable, Hint | None] = {}
        for var, hint in (*given, *self._hints):
            if not isinstance(var, core.Literal):
                group = self.alike.find(var)
                weaker = hint._replace(evidence=min(hint.evidence, Evidence.TIED))
                own[var] = shards.strongest([own.get(var), hint])
                tied[group] = shards.strongest([tied.get(group), weaker])

        def of(var: Atom) -> Hint | None:
            hint = own.get(var)
            if hint and hint.of_argument and hint.evidence is Evidence.STATED:
                return hint
            return shards.strongest([hint, tied.get(self.alike.find(var))])

        return [None if isinstance(v, core.Literal) else of(v) for v in variables]


class _Found(dict):
    """The ties of each jaxpr of a module."""

    on_several_layouts: set[Any] | None = None

    def __missing__(self, jaxpr: Jaxpr) -> _Ties:
        self[jaxpr] = _Ties(jaxpr, self)
        return self[jaxpr]


def _given_inside(
    jaxpr: Jaxpr, given: _Given, eqn: Equation, inner: Jaxpr, found: _Found
) -> _Given:
    """From what is given for a jaxpr to what is given for one that an equation of it runs."""
    local = eqn.primitive.name == "shard_map"  # Its arrays are smaller inside.
    pairs = [pair for pair in _counterparts(eqn, inner) if local or _same_shape(*pair)]
    hints = found[jaxpr].hints([ours for ours, _ in pairs], given)
    stated = _stated(inner.invars, eqn.params.get("in_shardings", ()), Evidence.STATED)
    stated += _stated(inner.outvars, eqn.params.get("out_shardings", ()), Evidence.WANTED)
    moved = {id(var) for var, _ in stated}
    inherited = ((its, hint) for (_, its), hint in zip(pairs, hints, strict=True))
    return stated + [(var, hint) for var, hint in inherited if hint and id(var) not in moved]


def _called_on_several_layouts(main: Jaxpr, given: _Given, found: _Found) -> set[Jaxpr]:
    """JAX lowers a jaxpr once, however often it is called, so no one layout suits these."""
    seen: dict[int, set[Any]] = collections.defaultdict(set)
    todo, several = [(main, given)], set()
    while todo:
        jaxpr, given = todo.pop()
        for eqn in jaxpr.eqns:
            for inner in filter(lambda x: found[x].holds_fused, jaxprs.bodies(eqn)):
                inside = _given_inside(jaxpr, given, eqn, inner, found)
                for var, hint in inside:
                    if hint.evidence > Evidence.WANTED and _same_shape(var, var):
                        seen[id(var)].add(shards.dimensions(hint.sharding, var.aval.ndim))
                if any(len(seen[id(var)]) > 1 for var in inner.invars):
                    several.add(inner)
                todo.append((inner, inside))
    return several


def _hints(around: Surroundings, found: _Found) -> list[Hint | None]:
    """For the equation's operands and results, from the program inwards."""
    main = around.levels[0].jaxpr
    given = _stated(main.invars, around.argument_shardings, Evidence.STATED, of_argument=True)
    given += _stated(main.outvars, around.result_shardings, Evidence.WANTED)
    if found.on_several_layouts is None:
        found.on_several_layouts = _called_on_several_layouts(main, given, found)
    for (jaxpr, eqn), (inner, _) in itertools.pairwise(around.levels):
        # By equation, since the lowering of a loop traces its body anew.
        shared = not found.on_several_layouts.isdisjoint(jaxprs.bodies(eqn))
        given = [] if shared else _given_inside(jaxpr, given, eqn, inner, found)
    jaxpr, eqn = around.levels[-1]
    return found[jaxpr].hints([*eqn.invars, *eqn.outvars], given)


def open_mesh(ctx: mlir.LoweringRuleContext) -> AbstractMesh | None:
    """The equation's mesh. None if each device has its arrays whole, or as its own.

    The mesh is empty if there are several devices, and nothing names their axes.
    """
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if mesh.are_all_axes_manual or (mesh.empty and lowering.target(ctx).is_one_device):
        return None
    return mesh


def find(ctx: mlir.LoweringRuleContext, around: Surroundings) -> Placement | None:
    """Where the equation's arrays lie, if it has an `open_mesh`."""
    mesh = open_mesh(ctx)
    if mesh is None:
        return None
    hints: list[Hint | None] = [None] * (len(ctx.avals_in) + len(ctx.avals_out))
    if mesh.empty or shards.is_left_to_xla(mesh):
        hints = _hints(around, lowering.per_module(ctx, _Found))
    if mesh.empty and (hint := shards.strongest(hints)):
        mesh = hint.sharding.mesh.abstract_mesh
    return Placement(mesh, hints)
