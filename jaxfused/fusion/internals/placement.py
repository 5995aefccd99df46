"""Finds out, while a program is lowered, how XLA will shard a fused function's arrays.

On an Auto mesh the types do not say. But the program's arguments have shardings, and elementwise
work ties each gradient to its parameter and its state, so XLA will shard them alike.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxfused.fusion import graph, shards
from jaxfused.fusion.internals import lowering
from jaxfused.fusion.regions import Regions
from jaxfused.fusion.shards import Evidence, Hint, Placement
from jaxfused.pallas import ops

_ELEMENTWISE = {*ops.NAMES, "add_any", "reduce_precision", "jaxfused_missed"}
_CALLEES = graph.CALLS | {"cond": "branches", "scan": "jaxpr", "while": "body_jaxpr"}


def _same_shape(a: Any, b: Any) -> bool:
    if isinstance(a, core.Literal) or isinstance(b, core.Literal):
        return False
    return getattr(a.aval, "shape", ()) == getattr(b.aval, "shape", ()) != ()


def _counterparts(eqn: Any, jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    """Each variable of an equation, and what it is called in a jaxpr that the equation runs."""
    yield from zip(reversed(eqn.invars), reversed(jaxpr.invars), strict=False)
    if len(eqn.outvars) == len(jaxpr.outvars):
        yield from zip(eqn.outvars, jaxpr.outvars, strict=True)


class _Ties:
    """Which variables of a jaxpr are sharded alike, and what its own constraints say of them."""

    def __init__(self, jaxpr: Any, found: "_Found") -> None:
        self.regions = Regions()
        self._hints: list[tuple[Any, Hint | None]] = []
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            if name in _ELEMENTWISE:
                self._join((v, eqn.outvars[0]) for v in eqn.invars)
            elif name == "optimization_barrier":
                self._join(zip(eqn.invars, eqn.outvars, strict=True))
            elif name == "sharding_constraint" and _same_shape(*eqn.invars, *eqn.outvars):
                sharding = eqn.params["sharding"]
                self._hints.append((eqn.invars[0], shards.hint_from(sharding, Evidence.WANTED)))
                self._hints.append((eqn.outvars[0], shards.hint_from(sharding, Evidence.STATED)))
            elif name in _CALLEES:
                for called in jax.tree.leaves(eqn.params[_CALLEES[name]]):
                    self._look_into(eqn, getattr(called, "jaxpr", called), found)

    def _join(self, pairs: Iterator[tuple[Any, Any]]) -> None:
        for a, b in pairs:
            if _same_shape(a, b):
                self.regions.join(a, b)

    def _look_into(self, eqn: Any, jaxpr: Any, found: "_Found") -> None:
        inner, first = found[jaxpr], dict[Hashable, Any]()
        pairs = [pair for pair in _counterparts(eqn, jaxpr) if _same_shape(*pair)]
        self._join((ours, first.setdefault(inner.regions.of(its), ours)) for ours, its in pairs)
        hints = inner.hints([its for _, its in pairs], ())
        self._hints += [(ours, hint) for (ours, _), hint in zip(pairs, hints, strict=True) if hint]

    def hints(
        self, variables: Sequence[Any], given: Sequence[tuple[Any, Hint | None]]
    ) -> list[Hint | None]:
        """The strongest hint for each variable, with what is `given` from outside the jaxpr."""
        own: dict[Any, Hint | None] = {}
        tied: dict[Hashable, Hint | None] = {}
        for var, hint in (*given, *self._hints):
            if hint and not isinstance(var, core.Literal):
                region = self.regions.of(var)
                weaker = hint._replace(evidence=min(hint.evidence, Evidence.TIED))
                own[var] = shards.strongest([own.get(var), hint])
                tied[region] = shards.strongest([tied.get(region), weaker])
        return [
            None
            if isinstance(v, core.Literal)
            else shards.strongest([own.get(v), tied.get(self.regions.of(v))])
            for v in variables
        ]


class _Found(dict):
    """The ties of each jaxpr of a module."""

    def __missing__(self, jaxpr: Any) -> _Ties:
        self[jaxpr] = _Ties(jaxpr, self)
        return self[jaxpr]


def _hints(ctx: mlir.LoweringRuleContext) -> list[Hint | None]:
    """For the equation's operands and results, from the program inwards."""
    levels, found = list(lowering.enclosing())[::-1], lowering.per_module(ctx, _Found)
    arguments, results = lowering.program_shardings()
    main = levels[0][0]
    given = [
        (var, shards.hint_from(sharding, evidence))
        for variables, shardings, evidence in (
            (main.invars, arguments, Evidence.STATED),
            (main.outvars, results, Evidence.WANTED),
        )
        for var, sharding in zip(variables, shardings[-len(variables) :], strict=False)
    ]
    for (jaxpr, eqn), (inner, _) in itertools.pairwise(levels):
        local = eqn.primitive.name == "shard_map"  # Its arrays are smaller inside.
        pairs = [pair for pair in _counterparts(eqn, inner) if local or _same_shape(*pair)]
        hints = found[jaxpr].hints([ours for ours, _ in pairs], given)
        given = [(its, hint) for (_, its), hint in zip(pairs, hints, strict=True)]
    jaxpr, eqn = levels[-1]
    if eqn.primitive is not ctx.primitive:
        raise LookupError("The equation is not on the stack.")
    return found[jaxpr].hints([*eqn.invars, *eqn.outvars], given)


def find(ctx: mlir.LoweringRuleContext) -> Placement | None:
    """Where the equation's arrays lie. None if each device has them whole, or as its own.

    The mesh is empty if there are several devices, and nothing names their axes.
    """
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    where = ctx.module_context.axis_context
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if mesh.are_all_axes_manual or (getattr(where, "num_devices", 0) == 1 and mesh.empty):
        return None
    hints: list[Hint | None] = [None] * len(avals)
    if mesh.empty or shards.is_left_to_xla(mesh):
        with contextlib.suppress(*lowering.UNKNOWN_JAX):  # Then XLA does the work, with a warning.
            hints = _hints(ctx)
    if mesh.empty and (hint := shards.strongest(hints)):
        mesh = hint.sharding.mesh.abstract_mesh
    return Placement(mesh, hints)
