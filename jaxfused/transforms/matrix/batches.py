"""Orthogonalizes many leaves, with the matrices of one type as a batch."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxfused import _intrinsics
from jaxfused._trees import even_parts
from jaxfused._types import PyTree
from jaxfused.transforms.common import norms
from jaxfused.transforms.matrix import newton_schulz
from jaxfused.transforms.matrix.views import View

# A batch takes about three times this. Twice as much is up to 7% faster in bfloat16, but then an
# unrolled model holds several hundred MB more of its gradients than under optax.
_BATCH_BYTES = 2**27
# Momentum can be twice the largest gradient. It comes here times this, and so stays finite.
HEADROOM = 0.25

Factors = tuple[jax.Array, jax.Array]


@jax.jit  # So that leaves of one shape are traced once.
def normalizers(x: jax.Array, eps: jax.Array) -> Factors:
    """Two factors whose product, which may be out of range, is `1 / (norm(x) + HEADROOM * eps)`."""
    shift, norm = norms.scaled_norm([x])
    divisor = norm + jnp.asarray(eps).astype(norm.dtype) * HEADROOM * shift
    return shift, 1 / jnp.where(divisor == 0, 1, divisor)


# JAX cannot transpose its own barrier where only some operands have a derivative.
_barrier = jax.custom_jvp(lax.optimization_barrier)
_barrier.defjvp(lambda primals, tangents: (_barrier(*primals), *tangents))


def _has_hidden_sharding(leaf: jax.Array) -> bool:
    mesh = jax.typeof(leaf).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _batches(
    leaves: Sequence[jax.Array], views: Sequence[View], dtypes: Sequence[np.dtype]
) -> Iterator[list[int]]:
    """The leaves' numbers, in batches of even size. A leaf that is a stack is a batch already.

    On an Auto mesh each leaf is alone, since batching leaves of different shardings moves them.
    """
    groups = collections.defaultdict(list)
    for i, (leaf, view) in enumerate(zip(leaves, views, strict=True)):
        alone = view.is_stack or _has_hidden_sharding(leaf)
        groups[i if alone else (jax.typeof(leaf), view, dtypes[i])].append(i)
    for group in groups.values():
        most = 1 if len(group) == 1 else max(1, _BATCH_BYTES // leaves[group[0]].nbytes)
        yield from even_parts(group, most)


def _normalized(
    leaves: Sequence[jax.Array], view: View, factors: Sequence[Factors | None], eps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The leaves' matrices over their norms, and what each is of the true momentum."""
    batch = jnp.concatenate([view.to_batch(x) for x in leaves])
    if view.is_stack:
        shift, inverse = jax.vmap(lambda x: normalizers(x, eps))(batch)
    else:
        # Without the barrier XLA works the factors out again for every element.
        columns = [jnp.stack(x) for x in zip(*factors, strict=True)]
        shift, inverse = _barrier(columns)
    return jax.vmap(norms.scaled)(batch, (shift, inverse)), HEADROOM * shift * inverse


def _batch(
    leaves: Sequence[jax.Array],
    factors: Sequence[Factors | None],
    coeffs: jax.Array,
    eps: jax.Array,
    traced_steps: jax.Array | None,
    *,
    steps: int | jax.Array,
    view: View,
    dtype: np.dtype,
    method: newton_schulz.Method,
) -> tuple[list[jax.Array], jax.Array]:
    """The results, and `coeffs`, which tie a batch to the last. Or XLA could start all at once."""

    def run(
        leaves: PyTree, factors: PyTree, coeffs: PyTree, eps: jax.Array, traced_steps: PyTree
    ) -> Any:
        leaves, coeffs = _barrier((leaves, coeffs))
        x, inverse = _normalized(leaves, view, factors, eps)
        count = steps if traced_steps is None else traced_steps
        x = newton_schulz.iterate(x, inverse, coeffs, count, eps, dtype, method)
        x, coeffs = _barrier((x, coeffs))
        # Equal parts of a whole buffer, which the next kernel reads where they lie if it can.
        return [view.from_batch(part) for part in jnp.split(x, len(leaves))], coeffs

    args, sharding = (leaves, factors, coeffs, eps, traced_steps), jax.typeof(leaves[0]).sharding
    if not (axes := sharding.mesh.explicit_axes):
        return run(*args)
    # Types cannot hold a product of a sharded matrix with itself, so XLA chooses in between.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        specs = [sharding.spec] * len(leaves), PartitionSpec()
        return jax.sharding.auto_axes(run, axes=axes, out_sharding=specs)(*args)


def orthogonalize(
    leaves: Sequence[jax.Array],
    factors: Sequence[Factors | None],
    coeffs: jax.Array,
    eps: jax.Array,
    *,
    steps: int | jax.Array,
    views: Sequence[View],
    dtypes: Sequence[np.dtype],
    method: newton_schulz.Method,
) -> list[jax.Array]:
    """Each leaf's result. `factors` are its `normalizers`, or None for a stack."""
    results: dict[int, jax.Array] = {}

    @functools.cache  # So that equal batches are traced once.
    def function(view: View, dtype: np.dtype) -> Callable[..., Any]:
        run = functools.partial(_batch, steps=steps, view=view, dtype=dtype, method=method)
        return _intrinsics.opaque(run)

    # In the order of the tree, in which XLA will ask for the results.
    for numbers in sorted(_batches(leaves, views, dtypes)):
        members = ([items[i] for i in numbers] for items in (leaves, factors))
        run = function(views[numbers[0]], dtypes[numbers[0]])
        done, coeffs = run(*members, coeffs, eps, None if isinstance(steps, int) else steps)
        results.update(zip(numbers, done, strict=True))
    return [results[i] for i in range(len(leaves))]
