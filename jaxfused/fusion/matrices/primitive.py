"""`each_matrix`, and its primitive with all rules but lowering.

The primitive's operands are a token, the shared values, and then each leaf's arrays. Its results
are a token, and then each leaf's results. Tokens put batches in order, or they could all start at
once.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from jaxfused._types import Atom, Aval, Equation, Operand
from jaxfused.fusion.route import Route
from jaxfused.internals import types

T = TypeVar("T")
Axes = tuple[int, ...]

matrices_p = core.Primitive("jaxfused_matrices")
matrices_p.multiple_results = True


class Products(enum.Enum):
    """What a device does to the operands of a float32 product, at JAX's default precision."""

    EXACT = enum.auto()
    TF32 = enum.auto()  # It keeps 11 bits, as many as float16 has.
    UNKNOWN = enum.auto()  # It may keep only 8, as a TPU does.


class BatchFunction(Hashable, Protocol):
    """It may equal another only if that computes the same."""

    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> Sequence[jax.Array]:
        """New values for the first few arrays, in any dtypes. All have the batch as first axis."""


@dataclasses.dataclass(frozen=True)
class Work:
    """What to do to a leaf's arrays: a stack of matrices, and then any state of each matrix."""

    fn: BatchFunction
    batch_axes: tuple[Axes, ...]  # Of each array. `fn` sees them as one, before the other axes.
    dtypes: tuple[np.dtype, ...]  # To which the results are cast.
    cost: int  # Of one matrix, beside those of other leaves.
    is_spread: bool = False  # Whether it renews all its arrays, and they are `for_each_matrix`'s.
    varying: frozenset[Hashable] = frozenset()  # Axes of a `shard_map` with other matrices on each.

    def count(self, shape: Sequence[int]) -> int:
        """Of the matrices in a first array of this shape."""
        return math.prod(shape[i] for i in self.batch_axes[0])


class Operands(NamedTuple):
    token: Any
    shared: list[Any]
    leaves: list[list[Any]]


def _cut(items: Iterable[T], lengths: Iterable[int]) -> list[list[T]]:
    rest = iter(items)
    return [list(itertools.islice(rest, length)) for length in lengths]


def unpack(operands: Sequence[Any], works: Sequence[Work]) -> Operands:
    lengths = [len(work.batch_axes) for work in works]
    shared, *leaves = _cut(operands[1:], [len(operands) - 1 - sum(lengths), *lengths])
    return Operands(operands[0], shared, leaves)


def results_by_leaf(results: Sequence[T], works: Sequence[Work]) -> list[list[T]]:
    return _cut(results[1:], (len(work.dtypes) for work in works))


def replacements(eqn: Equation) -> Iterator[tuple[Atom, Atom]]:
    """Each operand that gets a new value, with that value."""
    works = eqn.params["works"]
    pairs = zip(unpack(eqn.invars, works).leaves, results_by_leaf(eqn.outvars, works), strict=True)
    return (pair for arrays, results in pairs for pair in zip(arrays, results, strict=False))


def other_axes(rank: int, batch_axes: Axes) -> Axes:
    return tuple(i for i in range(rank) if i not in batch_axes)


def batch_shape(shape: Sequence[int], batch_axes: Axes) -> tuple[int, ...]:
    rest = (shape[i] for i in other_axes(len(shape), batch_axes))
    return math.prod(shape[i] for i in batch_axes), *rest


def to_batch(x: jax.Array, batch_axes: Axes) -> jax.Array:
    order = batch_axes + other_axes(x.ndim, batch_axes)
    return jnp.transpose(x, order).reshape(batch_shape(x.shape, batch_axes))


def from_batch(batch: jax.Array, shape: Sequence[int], batch_axes: Axes) -> jax.Array:
    order = batch_axes + other_axes(len(shape), batch_axes)
    return batch.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())


def result_dtypes(
    work: Work, arrays: Sequence[Aval], shared: Sequence[Aval], products: Products
) -> tuple[np.dtype, ...]:
    """Those that the function gives, before they are cast."""
    pairs = zip(arrays, work.batch_axes, strict=True)
    batch = tuple(
        jax.ShapeDtypeStruct((1, *batch_shape(x.shape, a)[1:]), x.dtype) for x, a in pairs
    )
    scalars = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shared)
    return _result_dtypes(work.fn, batch, scalars, products)


@functools.lru_cache(maxsize=256)
def _result_dtypes(
    fn: BatchFunction, batch: Any, shared: Any, products: Products
) -> tuple[np.dtype, ...]:
    with types.unchecked():
        results = jax.eval_shape(lambda x, y: fn(x, y, products), batch, shared)
    return tuple(x.dtype for x in results)


def each_matrix(
    works: Sequence[Work],
    leaves: Sequence[Sequence[jax.Array]],
    shared: Sequence[jax.Array],
    axis_names: tuple[Hashable, ...] | None = None,
    *,
    in_order: bool = True,
) -> list[list[jax.Array]]:
    """For each leaf, the results of its work on each of its matrices.

    Matrices of one type form batches. On a mesh each goes to one device, with its state, and the
    results come back with the shapes and shardings of the arrays that they replace.

    Args:
        works: One for each leaf.
        leaves: Each leaf's arrays, which may not be empty.
        shared: Small arrays that every batch gets.
        axis_names: The axes of the mesh along which replicas share the work. By default all but
            those of a `shard_map` or `pmap`. An axis that splits a matrix always shares.
        in_order: Whether leaves may come one by one, as gradients do. If not, batches are larger.
    """
    if not works:
        return []
    typed, operands = [], []
    for work, (first, *state) in zip(works, leaves, strict=True):
        varying = frozenset().union(*map(types.varying, (first, *state, *shared)))
        typed.append(dataclasses.replace(work, varying=varying))
        for x in first, *state:
            missing = tuple(varying - types.varying(x))
            operands.append(lax.pcast(x, missing, to="varying") if missing else x)
    params = {"works": tuple(typed), "axis_names": axis_names, "route": Route(None)}
    results = matrices_p.bind(np.int32(0), *shared, *operands, **params, in_order=in_order)
    return results_by_leaf(results, works)


def result_types(*avals: Aval, works: Sequence[Work], **_: object) -> list[Aval]:
    token, _shared, leaves = unpack(avals, works)
    return [token] + [
        aval.update(dtype=dtype, weak_type=False)
        for work, arrays in zip(works, leaves, strict=True)
        for aval, dtype in zip(arrays, work.dtypes, strict=False)
    ]


def _whole_leaf(
    work: Work, products: Products, arrays: Sequence[jax.Array], shared: Sequence[jax.Array]
) -> list[jax.Array]:
    def run(arrays: Sequence[jax.Array], shared: Sequence[jax.Array]) -> list[jax.Array]:
        results = work.fn(list(map(to_batch, arrays, work.batch_axes)), shared, products)
        return [
            from_batch(x, like.shape, axes).astype(dtype)
            for x, like, axes, dtype in zip(
                results, arrays, work.batch_axes, work.dtypes, strict=False
            )
        ]

    mesh = types.mesh_of(map(jax.typeof, arrays))
    if not mesh.explicit_axes:
        return run(arrays, shared)
    # Types cannot hold a product of a sharded matrix with itself, so XLA chooses in between.
    specs = [jax.typeof(x).sharding.spec for x in arrays[: len(work.dtypes)]]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(
            arrays, shared
        )


def leaf_by_leaf(
    *operands: Operand, works: Sequence[Work], products: Products = Products.UNKNOWN, **_: object
) -> list[jax.Array]:
    """The results in plain JAX, with no batches across leaves, for any device and any shapes."""
    token, shared, leaves = unpack(list(map(jnp.asarray, operands)), works)
    results = (_whole_leaf(w, products, x, shared) for w, x in zip(works, leaves, strict=True))
    return [token, *itertools.chain(*results)]


def _jvp(primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
    """Not through a device's narrow form, whose range suits the values but not their tangents."""
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]

    def run(*values: jax.Array) -> list[jax.Array]:
        given = dict(zip(moving, values, strict=True))
        return leaf_by_leaf(*(given.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(run, [primals[i] for i in moving], [tangents[i] for i in moving])


@dataclasses.dataclass(frozen=True)
class _Unshared:
    """A function whose shared values differ among matrices, and so come as its last arrays."""

    fn: BatchFunction
    count: int

    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> Sequence[jax.Array]:
        def of_one(*arrays: jax.Array) -> list[jax.Array]:
            batch = [x[None] for x in arrays[: -self.count]]
            return [x[0] for x in self.fn(batch, arrays[-self.count :], products)]

        return jax.vmap(of_one)(*arrays)


def _joined(work: Work, arrays: list[jax.Array], shared: list[jax.Array]) -> list[jax.Array]:
    stack = [arrays[0].shape[i] for i in work.batch_axes[0]]
    return [*arrays, *(lax.broadcast(x, stack) for x in shared)]


def _batch(
    axis: Any, operands: Sequence[Operand], dims: Sequence[int | None], **params: Any
) -> tuple[list[Any], list[int | None]]:
    """The members of a `vmap` are one more axis of each stack."""
    if axis.size == 0:
        results = jax.vmap(functools.partial(leaf_by_leaf, **params), tuple(dims), axis_size=0)(
            *operands
        )
        return results, [0] * len(results)
    works, (_, shared_dims, leaf_dims) = params["works"], unpack(dims, params["works"])
    token, shared, leaves = unpack(operands, works)
    unshared = len(shared) * any(dim is not None for dim in shared_dims)
    stacked, arrays, result_dims = [], [], list[int | None]([None])
    for work, own, own_dims in zip(works, leaves, leaf_dims, strict=True):
        is_mapped = unshared or any(dim is not None for dim in own_dims)
        if is_mapped:
            joined, in_axes = functools.partial(_joined, work), (own_dims, shared_dims[:unshared])
            own = jax.vmap(joined, in_axes, axis_size=axis.size)(own, shared[:unshared])
            axes = (*work.batch_axes, *[tuple(range(len(work.batch_axes[0])))] * unshared)
            work = dataclasses.replace(
                work,
                fn=_Unshared(work.fn, unshared) if unshared else work.fn,
                batch_axes=tuple((0, *(i + 1 for i in x)) for x in axes),
            )
        stacked.append(work)
        arrays += own
        result_dims += [0 if is_mapped else None] * len(work.dtypes)
    params["works"] = tuple(stacked)
    return matrices_p.bind(token, *shared[unshared:], *arrays, **params), result_dims


matrices_p.def_abstract_eval(result_types)
matrices_p.def_impl(leaf_by_leaf)
ad.primitive_jvps[matrices_p] = _jvp
batching.fancy_primitive_batchers[matrices_p] = _batch
