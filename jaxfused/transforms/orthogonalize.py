"""Orthogonalizes many leaves, with the matrices of one type as a batch."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._parts import even_parts
from jaxfused.transforms import newton_schulz, norms
from jaxfused.transforms.matrices import View

# A batch takes about three times this. Larger ones would gain nothing: this fills any GPU.
_BATCH_BYTES = 2**28
# Momentum can be twice the largest gradient. It comes here times this, and so stays finite.
HEADROOM = 0.25

Factors = tuple[jax.Array, jax.Array]


@jax.jit  # So that leaves of one shape are traced once.
def normalizers(x: jax.Array, eps: Any) -> Factors:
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
    leaves: Sequence[jax.Array], view: View, factors: Sequence[Factors | None], eps: Any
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


def orthogonalize(
    leaves: Sequence[jax.Array],
    factors: Sequence[Factors | None],
    coeffs: jax.Array,
    eps: jax.Array,
    *,
    steps: Any,
    views: Sequence[View],
    dtypes: Sequence[np.dtype],
    method: newton_schulz.Method,
) -> list[jax.Array]:
    """Each leaf's result. `factors` are its `normalizers`, or None for a stack."""

    def all_batches(leaves: Any, factors: Any, coeffs: Any, eps: Any, traced: Any) -> Any:
        done: list[jax.Array] = []
        for numbers in batches:
            # Or XLA could hold the temporaries of all batches at once.
            done[-1:], members = _barrier((done[-1:], [leaves[i] for i in numbers]))
            view, dtype = views[numbers[0]], dtypes[numbers[0]]
            x, inverse = _normalized(members, view, [factors[i] for i in numbers], eps)
            count = steps if traced is None else traced
            done.append(newton_schulz.iterate(x, inverse, coeffs, count, eps, dtype, method))
        # Equal parts of a whole buffer, which the next kernel reads where they lie if it can.
        parts = {
            i: views[i].from_batch(part)
            for numbers, x in zip(batches, done, strict=True)
            for i, part in zip(numbers, jnp.split(x, len(numbers)), strict=True)
        }
        return [parts[i] for i in range(len(leaves))]

    batches = list(_batches(leaves, views, dtypes))
    shardings = [jax.typeof(x).sharding for x in leaves]
    args = leaves, factors, coeffs, eps, None if isinstance(steps, int) else steps
    mesh = next((x.mesh for x in shardings if x.mesh.explicit_axes), None)
    if mesh is None:
        return all_batches(*args)
    # Types cannot hold a product of a sharded matrix with itself, so XLA chooses in between.
    with jax.sharding.use_abstract_mesh(mesh):
        specs = [x.spec for x in shardings]
        return jax.sharding.auto_axes(all_batches, axes=mesh.explicit_axes, out_sharding=specs)(
            *args
        )
