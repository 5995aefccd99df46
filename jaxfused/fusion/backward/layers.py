"""Along which axes an equation treats each layer apart, and what it does to one layer.

An array holds its layers along one axis, as equal blocks. A layer keeps that axis, so an equation
needs at most another shape among its parameters to work on one.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxfused import _intrinsics
from jaxfused._types import Atom, Aval, Equation, Operand
from jaxfused.fusion.matrices.primitive import matrices_p, unpack
from jaxfused.internals import editing, jaxprs
from jaxfused.pallas.multi_tensor import ops

# What joins the layers' results, for an equation that reduces over them.
FOLDS: dict[str, Callable[..., jax.Array]] = {
    "reduce_sum": jnp.sum,
    "dot_general": jnp.sum,
    "reduce_prod": jnp.prod,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}
_ALSO_ELEMENTWISE = {
    *("sharding_constraint", "reshard", "optimization_barrier", "name", "reduce_precision"),
    *("psum", "psum_invariant", "pvary", "pmax", "pmin", "add_any", "real", "imag", "conj"),
}
# The parameter with the axes along which these mix elements.
_MIXED = {
    **dict.fromkeys(["concatenate", "sort", "iota"], "dimension"),
    **dict.fromkeys(["split", "cumsum", "cumprod", "cummax", "cummin"], "axis"),
    "rev": "dimensions",
}
_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}
_SHAPES |= {"slice": "limit_indices"}


class Split(NamedTuple):
    """The axis that holds the layers in each operand and result, or None where all share it."""

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]

    @property
    def is_fold(self) -> bool:
        return all(axis is None for axis in self.results)


def _shapes(eqn: Equation) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
    return [v.aval.shape for v in eqn.invars], eqn.outvars[0].aval.shape


def _alike(eqn: Equation, mixed: Sequence[int] = ()) -> Iterator[Split]:
    operands, result = _shapes(eqn)
    for axis in set(range(len(result))).difference(mixed):
        own = (axis if x[axis : axis + 1] == (result[axis],) else None for x in operands)
        yield Split(tuple(own), (axis,) * len(eqn.outvars))


def _broadcast(eqn: Equation) -> Iterator[Split]:
    (operand,), result = _shapes(eqn)
    kept = {j: i for i, j in enumerate(eqn.params["broadcast_dimensions"]) if operand[i] > 1}
    return (Split((kept.get(j),), (j,)) for j in range(len(result)))


def _reshape(eqn: Equation) -> Iterator[Split]:
    (operand,), result = _shapes(eqn)
    starts = {math.prod(operand[:i]): i for i, n in enumerate(operand) if n > 1}
    pairs = ((starts.get(math.prod(result[:j])), j) for j in range(len(result)))
    return (Split((i,), (j,)) for i, j in pairs if i is not None)


def _reduction(eqn: Equation) -> Iterator[Split]:
    axes = range(eqn.invars[0].aval.ndim)
    kept = [i for i in axes if i not in eqn.params["axes"]]
    return (Split((i,), (kept.index(i) if i in kept else None,)) for i in axes)


def _product(eqn: Equation) -> Iterator[Split]:
    contracted, batch = eqn.params["dimension_numbers"]
    left, right = (
        [i for i in range(v.aval.ndim) if i not in (*a, *b)]
        for v, a, b in zip(eqn.invars, contracted, batch, strict=True)
    )
    kept = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
    yield from (Split(pair, (j,)) for j, pair in enumerate(kept))
    yield from (Split(pair, (None,)) for pair in zip(*contracted, strict=True))


def _matrices(eqn: Equation) -> Iterator[Split]:
    (work, *others), shared = eqn.params["works"], unpack(eqn.invars, eqn.params["works"]).shared
    for axes in () if others else zip(*work.batch_axes, strict=False):
        yield Split((None, *[None] * len(shared), *axes), (None, *axes[: len(work.dtypes)]))


def _is_position(eqn: Equation) -> bool:
    is_call = eqn.primitive.name == "custom_vmap_call"
    return is_call and any(_intrinsics.name_of(x) == "position" for x in jaxprs.bodies(eqn)[0].eqns)


def _all_splits(eqn: Equation) -> Iterator[Split]:
    name, params = eqn.primitive.name, eqn.params
    if name == "broadcast_in_dim":
        return _broadcast(eqn)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _reshape(eqn)
    if name == "transpose":
        return (Split((i,), (j,)) for j, i in enumerate(params["permutation"]))
    if name in FOLDS:
        return _product(eqn) if name == "dot_general" else _reduction(eqn)
    if eqn.primitive is matrices_p:
        return _matrices(eqn)
    if name in _MIXED:
        return _alike(eqn, jax.tree.leaves(params[_MIXED[name]]))
    if name == "pad":
        return _alike(eqn, [i for i, x in enumerate(params["padding_config"]) if any(x)])
    if name == "slice":
        (operand,), result = _shapes(eqn)
        return _alike(eqn, [i for i, n in enumerate(result) if n != operand[i]])
    is_elementwise = ops.of(eqn) is not None or name in _ALSO_ELEMENTWISE or _is_position(eqn)
    return _alike(eqn) if is_elementwise and len(eqn.outvars) == 1 else iter(())


def _can_be_cut(aval: Aval, axis: int, layers: int) -> bool:
    return aval.shape[axis] % layers == 0 and aval.sharding.spec[axis] is None


def splits(eqn: Equation, layers: int) -> Iterator[Split]:
    """Each way to run an equation in this many parts."""
    for split in _all_splits(eqn):
        pairs = zip([*eqn.invars, *eqn.outvars], [*split.operands, *split.results], strict=True)
        if all(axis is None or _can_be_cut(v.aval, axis, layers) for v, axis in pairs):
            yield split


def split_along(eqn: Equation, axes: Mapping[Atom, int], layers: int) -> Split | None:
    """The way that suits the operands which hold layers, if there are any."""
    own = {i: axes[v] for i, v in enumerate(eqn.invars) if editing.is_variable(v) and v in axes}
    fitting = (x for x in splits(eqn, layers) if all(x.operands[i] == own[i] for i in own))
    return next(fitting, None) if own else None


def _unsharded_along(sharding: Any, axis: int) -> Any:
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) <= axis:
        return sharding
    spec = sharding.spec.partitions
    return sharding.update(spec=PartitionSpec(*spec[:axis], None, *spec[axis + 1 :]))


def on_one(
    eqn: Equation, operands: Sequence[Operand], *, split: Split, layers: int, number: jax.Array
) -> list[Operand]:
    """The results for one layer or, of a fold, that layer's share."""
    name, params, axis = _intrinsics.name_of(eqn), dict(eqn.params), split.results[-1]
    if name == "once":
        return [_intrinsics.once(*operands)]
    if name == "transpose":  # Kernels take a reshape, and `vmap` moves its axis past the layers.
        shape, order = jnp.shape(operands[0]), params["permutation"]
        if (moved := [i for i in order if shape[i] > 1]) == sorted(moved):
            return [jnp.reshape(operands[0], [shape[i] for i in order])]
    if axis is not None:
        if _is_position(eqn):
            return [_intrinsics.position_in_block(operands[0], axis, layers, number)]
        if key := _SHAPES.get(name):
            params[key] = tuple(n // layers if i == axis else n for i, n in enumerate(params[key]))
        if name == "sharding_constraint":
            params["sharding"] = _unsharded_along(params["sharding"], axis)
    return jaxprs.bind(eqn.replace(params=params), operands)
