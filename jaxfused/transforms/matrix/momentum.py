"""Orthogonalized momentum, the first link of Muon and its variants."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonState

from jaxfused import _trees
from jaxfused._types import Leaf, Params, PyTree, State, Updates
from jaxfused.transforms.common import hyperparameters, leafwise, norms, precision
from jaxfused.transforms.common.leafwise import Coefficients, Moment
from jaxfused.transforms.common.norms import AxisName
from jaxfused.transforms.matrix import coefficients, newton_schulz, orthogonalize
from jaxfused.transforms.matrix.orthogonalize import HEADROOM, Iteration
from jaxfused.transforms.matrix.views import View

_DEFAULT_PRECISIONS = None, "default", "bfloat16"  # JAX's names for one setting.


class Settings(NamedTuple):
    """The link's arguments, checked."""

    ns_coeffs: PyTree
    ns_steps: int | jax.Array
    beta: ArrayLike
    eps: ArrayLike
    mu_dtype: np.dtype | None
    nesterov: bool
    adaptive: bool
    preconditioning: str
    ns_dtype: np.dtype | None
    axis_names: tuple[Hashable, ...] | None
    # Whether a later link scales up the smallest neurons, which pairs in bfloat16 would lose.
    needs_range: bool = False


def checked(
    ns_coeffs: PyTree,
    ns_steps: ArrayLike,
    beta: ArrayLike,
    eps: ArrayLike,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    adaptive: bool,
    preconditioning: str,
    ns_dtype: DTypeLike | None,
    axis_name: AxisName,
) -> Settings:
    hyperparameters.check_decay(beta=beta)
    hyperparameters.check_not_negative(eps=eps)
    if preconditioning not in newton_schulz.PRECONDITIONINGS:
        raise ValueError(
            f"`preconditioning` must be one of {newton_schulz.PRECONDITIONINGS}, "
            f"but is {preconditioning!r}."
        )
    ns_dtype = hyperparameters.storage_dtype("ns_dtype", ns_dtype)
    if ns_dtype is not None and ns_dtype.name not in ("bfloat16", "float32", "float64"):
        raise ValueError(f"`ns_dtype` must be bfloat16, float32 or float64, but is {ns_dtype}.")
    return Settings(
        ns_steps=(steps := coefficients.checked_steps(ns_steps)),
        ns_coeffs=coefficients.checked_coeffs(ns_coeffs, steps),
        beta=beta,
        eps=eps,
        mu_dtype=hyperparameters.storage_dtype("mu_dtype", mu_dtype),
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        ns_dtype=ns_dtype,
        axis_names=norms.named_axes(axis_name),
    )


def _direction(g: jax.Array, mu: jax.Array, c: Coefficients) -> tuple[jax.Array, ...]:
    mu = c["beta"].average(g, mu)
    return leafwise.corrected_momentum(g, mu, c), mu


def _momentum(settings: Settings) -> leafwise.Link:
    """Gives the bias-corrected momentum, times the headroom."""

    def make_state(count: jax.Array, mu: PyTree) -> MuonState:
        return MuonState(count, mu, jnp.array(settings.ns_coeffs))

    def scalars(count: jax.Array) -> Coefficients:
        c = leafwise.rates(beta=settings.beta)
        factors = leafwise.momentum_factors(c["beta"], count, settings.nesterov)
        return c | {name: HEADROOM * factor for name, factor in factors.items()}

    moments = {"mu": Moment(settings.beta, settings.mu_dtype)}
    return leafwise.link(make_state, moments, _direction, scalars, counter="count")


def _iteration_dtype(settings: Settings, direction: jax.Array, grad: Leaf, mu: Leaf) -> np.dtype:
    if jnp.iscomplexobj(direction):
        return direction.dtype
    if settings.ns_dtype is not None:
        return settings.ns_dtype
    is_narrow = precision.dtype_of(grad) == mu.dtype == jnp.bfloat16 and not settings.needs_range
    return mu.dtype if is_narrow else direction.dtype


def _iteration(settings: Settings, dtype: np.dtype, steps: int | jax.Array) -> Iteration:
    chosen = jax.default_matmul_precision.value
    may_pair = coefficients.are_standard(settings.ns_coeffs) and not str(chosen).startswith("BF16")
    may_pair &= settings.preconditioning == "frobenius"
    may_pair &= not (settings.needs_range and dtype == jnp.bfloat16)
    return Iteration(
        newton_schulz.Method(dtype, settings.preconditioning, may_pair),
        steps if isinstance(steps, int) else None,
        chosen,
        may_narrow=settings.ns_dtype is None
        and dtype == jnp.float32
        and chosen in _DEFAULT_PRECISIONS,
    )


def link(
    settings: Settings, views_of: Callable[[Updates], Mapping[KeyPath, View]]
) -> leafwise.Link:
    momentum = _momentum(settings)

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        directions, state = momentum.update(updates, state, params)
        grads, mus, wide = map(_trees.by_path, (updates, state.mu, directions))
        wide, views = {path: x for path, x in wide.items() if x.size}, views_of(updates)
        coeffs, steps = jnp.asarray(state.ns_coeffs), settings.ns_steps
        if coeffs.ndim == 2 and settings.ns_coeffs is not coefficients.POLAR_EXPRESS:
            steps = len(coeffs)  # As in optax.
        iterations = {
            path: _iteration(settings, _iteration_dtype(settings, x, grads[path], mus[path]), steps)
            for path, x in wide.items()
        }
        shared = [coeffs, jnp.asarray(hyperparameters.widen(settings.eps))]
        results = orthogonalize.orthogonalize(
            list(wide.values()),
            [views[path] for path in wide],
            list(iterations.values()),
            shared if isinstance(steps, int) else [*shared, steps],
            settings.axis_names,
        )
        orthogonal = dict(zip(wide, results, strict=True))

        def finish(path: KeyPath, direction: jax.Array) -> jax.Array:
            if path not in orthogonal or not settings.adaptive:
                return orthogonal.get(path, direction)
            x, stored = orthogonal[path], orthogonalize.narrowed(direction, iterations[path])
            return x * (jnp.sum(jnp.conj(stored.astype(x.dtype)) * x) / HEADROOM)

        return jax.tree.map_with_path(finish, directions), state

    return momentum._replace(update=update)
