"""Finds what a function's arguments were cast or scaled from, so that it can repeat that work.

Given `g.astype(float32) * scale`, the kernel loads the 16-bit `g` (prologue fusion).
XLA does the same for optax's update, but cannot fuse into a kernel, and would write a wide copy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxfused._types import Aval, Jaxpr, Operand
from jaxfused.fusion.finding.casts import widens
from jaxfused.fusion.planning import graph
from jaxfused.fusion.planning.classify import can_map
from jaxfused.internals import jaxprs, tracers
from jaxfused.pallas.multi_tensor import ops

_MAX_DEPTH = 24  # Room for a cast, a loss scale and two clips.


def _widened_results(called: Jaxpr) -> set[int]:
    """Which results of a jaxpr are widening casts."""
    jaxpr = jaxprs.opened(called)
    casts = {eqn.outvars[0] for eqn in jaxpr.eqns if widens(eqn)}
    return {i for i, v in enumerate(jaxpr.outvars) if isinstance(v, core.Var) and v in casts}


class LookBack:
    """The `sources` of some arrays, each once, and a way to make the arrays from them again.

    Under `vmap`, a value for each of the `members` counts as a scalar.
    """

    def __init__(self, arrays: Sequence[Operand], members: int = 1) -> None:
        self._arrays, self._members = arrays, members
        # By id. Each entry holds its array, so that the id is not used again.
        self._sources_of: dict[int, tuple[Any, dict[int, Any]]] = {}
        self._origins: dict[int, tuple[Any, list[Any]]] = {}
        self._depth = _MAX_DEPTH if tracers.can_be_followed() else 0
        found: dict[int, Any] = {}
        for x in arrays:
            found |= self._find(x, self._depth)
        self.sources = list(found.values())

    @property
    def goes_back(self) -> bool:
        return bool(self._origins)

    def _is_big(self, x: Operand) -> bool:
        size = jax.typeof(x).size
        return not (isinstance(size, int) and 1 <= size <= self._members)

    def _as_scalar(self, x: Operand) -> Aval:
        aval = jax.typeof(x)
        return aval if self._is_big(x) else jax.core.ShapedArray((), aval.dtype)

    def _find_unshaped(self, scalar: Operand) -> None:
        """`vmap` gives a scalar each leaf's rank. Without those axes all leaves share it again."""
        while not self._is_big(scalar) and (origin := tracers.origin(scalar)):
            if origin[0].primitive is not lax.broadcast_in_dim_p:
                return
            self._origins[id(scalar)] = origin
            (scalar,) = origin[1]

    def _find(self, x: Operand, depth: int) -> dict[int, Any]:
        """The arrays furthest back, by id, that take no more bytes to read than `x`."""
        if id(x) in self._sources_of:
            return self._sources_of[id(x)][1]
        sources = {id(x): x}
        if depth and self._is_big(x) and (origin := tracers.origin(x)):
            eqn, operands = origin
            operation = ops.OPERATIONS.get(eqn.primitive)  # No intrinsic: those are calls.
            if can_map(operation, list(map(self._as_scalar, operands)), [jax.typeof(x)]):
                behind: dict[int, Any] = {}
                for operand in filter(self._is_big, operands):
                    behind |= self._find(operand, depth - 1)
                dtypes = [source.dtype for source in behind.values()]
                is_no_larger = sum(d.itemsize for d in dtypes) <= x.dtype.itemsize
                if is_no_larger and ops.STORABLE.issuperset(dtypes):
                    sources, self._origins[id(x)] = behind, origin
                    for operand in operands if self._members > 1 else ():
                        self._find_unshaped(operand)
        self._sources_of[id(x)] = x, sources
        return sources

    def replay(self, sources: Sequence[Operand]) -> list[Operand]:
        """The arrays, computed from stand-ins for the sources. Scalars are closed over."""
        made = dict(zip(map(id, self.sources), sources, strict=True))
        return [self._make(x, made) for x in self._arrays]

    def _make(self, x: Operand, made: dict[int, Any]) -> Operand:
        if id(x) not in made and id(x) in self._origins:
            eqn, operands = self._origins[id(x)]
            made[id(x)] = eqn.primitive.bind(*(self._make(y, made) for y in operands), **eqn.params)
        return made.get(id(x), x)

    def stopped_before_a_cast(self) -> bool:
        """Whether a source is a widening cast that a nested call keeps out of reach."""
        widened_results = functools.cache(_widened_results)
        for source in filter(self._is_big, self.sources if self._depth else ()):
            origin = tracers.origin(source)
            if origin is None or origin[0].primitive.name == "jaxfused":
                continue
            called = graph.callee(origin[0])
            if called is not None and tracers.result_index(source) in widened_results(called):
                return True
        return False
