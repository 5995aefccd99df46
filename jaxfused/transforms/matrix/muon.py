"""Muon: orthogonalized momentum for matrices, beside AdamW for the other leaves."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr
from optax.contrib import MuonState

from jaxfused import _trees
from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision
from jaxfused.transforms.matrix import batches, newton_schulz
from jaxfused.transforms.matrix import views as matrices
from jaxfused.transforms.matrix.batches import HEADROOM
from jaxfused.transforms.matrix.newton_schulz import STANDARD
from jaxfused.transforms.matrix.views import View

_PRESETS = {
    "standard": STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


class Means(NamedTuple):
    """What the maths leaves to its caller, who knows how it will run."""

    # Wraps a function, with no change to its results, so that it stays in one piece.
    apart: Callable[[Callable[..., Any]], Callable[..., Any]]
    symmetric: newton_schulz.SymmetricProduct


class Settings(NamedTuple):
    ns_coeffs: Any
    ns_steps: Any
    beta: Any
    eps: Any
    mu_dtype: Any
    nesterov: bool
    adaptive: bool
    preconditioning: str
    consistent_rms: Any
    ns_dtype: Any


def _checked_steps(value: Any) -> Any:
    known = hyperparameters.known_value("ns_steps", value)
    if known is not None and not (known >= 1 and known.is_integer()):
        raise ValueError(f"`ns_steps` must be a whole number of at least 1, but is {value}.")
    return jnp.reshape(value, ()).astype(jnp.int32) if known is None else int(known)


def _checked_coeffs(coeffs: Any, steps: Any) -> Any:
    if isinstance(coeffs, str):
        if coeffs not in _PRESETS:
            raise ValueError(f"`ns_coeffs` may name 'standard' or 'dion', but is {coeffs!r}.")
        coeffs = _PRESETS[coeffs]
    try:
        shape = jax.eval_shape(lambda: jnp.asarray(coeffs)).shape
    except (TypeError, ValueError):
        shape = ()
    if len(shape) not in (1, 2) or shape[-1] != 3 or 0 in shape:
        raise ValueError(f"`ns_coeffs` must be three numbers, or rows of three, but is {coeffs!r}.")
    known = [x for x in jax.tree.leaves(coeffs) if not isinstance(x, jax.core.Tracer)]
    if not all(np.isfinite(x).all() for x in known):
        raise ValueError(f"`ns_coeffs` must be finite, but is {coeffs!r}.")
    if len(shape) == 2 and isinstance(steps, int) and shape[0] > steps:
        raise ValueError(f"`ns_coeffs` has a row for {shape[0]} steps, but `ns_steps` is {steps}.")
    return coeffs


def _checked(settings: Settings) -> Settings:
    hyperparameters.check_decay("beta", settings.beta)
    hyperparameters.check_not_negative("eps", settings.eps)
    if settings.consistent_rms is not None:
        hyperparameters.check_positive("consistent_rms", settings.consistent_rms)
    if settings.preconditioning not in newton_schulz.PRECONDITIONINGS:
        raise ValueError(
            f"`preconditioning` must be one of {newton_schulz.PRECONDITIONINGS}, "
            f"but is {settings.preconditioning!r}."
        )
    ns_dtype = hyperparameters.storage_dtype("ns_dtype", settings.ns_dtype)
    if ns_dtype is not None and ns_dtype.name not in ("bfloat16", "float32", "float64"):
        raise ValueError(f"`ns_dtype` must be bfloat16, float32 or float64, but is {ns_dtype}.")
    steps = _checked_steps(settings.ns_steps)
    return settings._replace(
        ns_coeffs=_checked_coeffs(settings.ns_coeffs, steps),
        ns_steps=steps,
        mu_dtype=hyperparameters.storage_dtype("mu_dtype", settings.mu_dtype),
        ns_dtype=ns_dtype,
    )


def _direction(g: jax.Array, mu: jax.Array, c: Any) -> tuple[jax.Array, ...]:
    mu = c["beta"].average(g, mu)
    return leafwise.corrected_momentum(g, mu, c), mu


def _momentum(settings: Settings) -> optax.GradientTransformation:
    """Gives the bias-corrected momentum, times the headroom."""

    def init(params: Any) -> MuonState:
        mu = precision.init_moment(params, settings.mu_dtype)
        return MuonState(jnp.zeros([], jnp.int32), mu, jnp.array(settings.ns_coeffs))

    def coefficients(count: jax.Array) -> dict[str, Any]:
        c = leafwise.rates(beta=settings.beta)
        factors = leafwise.momentum_factors(c["beta"], count, settings.nesterov)
        return c | {name: HEADROOM * factor for name, factor in factors.items()}

    slow = {"mu": hyperparameters.is_slow(settings.beta)}
    return leafwise.transformation(init, _direction, coefficients, slow, counter="count")


def _iteration_dtype(settings: Settings, direction: Any, grad: Any, mu: Any) -> np.dtype:
    if jnp.iscomplexobj(direction):
        return direction.dtype
    if settings.ns_dtype is not None:
        return settings.ns_dtype
    return mu.dtype if precision.dtype_of(grad) == mu.dtype == jnp.bfloat16 else direction.dtype


def _method(settings: Settings, means: Means) -> newton_schulz.Method:
    coeffs = jax.tree.leaves(settings.ns_coeffs)
    is_standard = all(isinstance(x, float) for x in coeffs) and tuple(coeffs) == STANDARD
    rounds_to_bfloat16 = str(jax.default_matmul_precision.value).startswith("BF16")
    may_pair = is_standard and settings.preconditioning == "frobenius" and not rounds_to_bfloat16
    return newton_schulz.Method(settings.preconditioning, may_pair, means.symmetric)


def _shape_factor(view: View, consistent_rms: Any) -> Any:
    if consistent_rms is None:
        return max(1, view.fan_out / view.fan_in) ** 0.5
    return max(view.fan_in, view.fan_out) ** 0.5 * hyperparameters.widen(consistent_rms)


def _orthogonal_momentum(
    settings: Settings, views: Mapping[KeyPath, View], means: Means
) -> optax.GradientTransformation:
    momentum = _momentum(settings)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = momentum.update(updates, state, params)
        grads, mus, wide = map(_trees.by_path, (updates, state.mu, directions))
        wide = {path: x for path, x in wide.items() if x.size}
        eps = jnp.asarray(hyperparameters.widen(settings.eps))
        dtypes = [_iteration_dtype(settings, x, grads[path], mus[path]) for path, x in wide.items()]
        narrow = {  # float64 has a wider range, so it is narrowed only over its norm.
            path: x if x.dtype == jnp.float64 else x.astype(dtype)
            for (path, x), dtype in zip(wide.items(), dtypes, strict=True)
        }
        factors = [
            None if views[path].is_stack else batches.normalizers(x, eps)
            for path, x in wide.items()
        ]
        results = batches.orthogonalize(
            list(narrow.values()),
            factors,
            state.ns_coeffs,
            eps,
            steps=settings.ns_steps,
            views=[views[path] for path in wide],
            dtypes=dtypes,
            method=_method(settings, means),
            apart=means.apart,
        )
        orthogonal = dict(zip(wide, results, strict=True))

        def finish(path: KeyPath, direction: jax.Array) -> jax.Array:
            if path not in orthogonal:
                return direction
            x = orthogonal[path].astype(direction.dtype)
            if settings.adaptive:
                x *= jnp.sum(jnp.conj(narrow[path].astype(x.dtype)) * x) / HEADROOM
            factor = _shape_factor(views[path], settings.consistent_rms)
            return jnp.asarray(factor).astype(x.dtype) * x

        return jax.tree.map_with_path(finish, directions), state

    return optax.GradientTransformation(momentum.init, update)


def _split(tree: Any, paths: Container[KeyPath]) -> dict[str, Any]:
    """The tree for each optimizer, with holes as `optax.partition` leaves them."""

    def part(wanted: bool) -> Any:
        return jax.tree.map_with_path(
            lambda path, x: x if (path in paths) == wanted else optax.MaskedNode(), tree
        )

    return {"muon": part(True), "adam": part(False)}


def muon(
    learning_rate: Any,
    settings: Settings,
    weight_decay: Any,
    mask: Any,
    numbers: Any,
    adamw: optax.GradientTransformationExtraArgs,
    means: Means,
) -> optax.GradientTransformationExtraArgs:
    """With the state of `optax.partition`, which itself refuses a gradient of None."""
    matrices.check(numbers)
    settings, scale = _checked(settings), chains.learning_rate(learning_rate)
    witness = chains.Witness("mu", dtype_chosen=settings.mu_dtype is not None)

    def parts(views: Mapping[KeyPath, View]) -> dict[str, optax.GradientTransformationExtraArgs]:
        # The empty link stands where optax scales by shape.
        first = _orthogonal_momentum(settings, views, means), optax.identity()
        for_matrices = chains.with_decay(
            weight_decay, mask, lambda decay, _: chains.chain(witness, *first, decay, scale)
        )
        return {"muon": for_matrices, "adam": adamw}

    parts({})  # So that a bad argument raises now.

    def init(params: Any) -> optax.PartitionState:
        views = matrices.views(numbers, params)
        trees = _split(params, views)
        return optax.PartitionState(
            {name: optax.MaskedState(tx.init(trees[name])) for name, tx in parts(views).items()}
        )

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if set(getattr(state, "inner_states", ())) != {"muon", "adam"}:
            raise TypeError(
                f"`state` must come from this optimizer's `init`, but is a {type(state).__name__}. "
                "The order is `update(grads, state, params)`."
            )
        if params is not None:
            _trees.check_paths(updates, params, "params")
        views = matrices.views(numbers, updates if params is None else params)
        grads, leaves = _split(updates, views), _split(params, views)
        merged, states = {}, {}
        for name, tx in parts(views).items():
            inner = state.inner_states[name].inner_state
            part, inner = tx.update(grads[name], inner, leaves[name], **extra_args)
            merged.update(_trees.by_path(part))
            states[name] = optax.MaskedState(inner)
        updates = jax.tree.map_with_path(lambda path, _: merged.get(path), updates)
        return updates, optax.PartitionState(states)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_muon(node: Any) -> bool:
    return isinstance(node, optax.PartitionState) and any(
        isinstance(x, optax.contrib.MuonState) for x in _first_links(node).values()
    )


def _first_links(state: optax.PartitionState) -> dict[Any, Any]:
    chains = {name: masked.inner_state for name, masked in state.inner_states.items()}
    return {name: chain[0] for name, chain in chains.items() if type(chain) is tuple and chain}


def find(tree: Any) -> dict[str, tuple[str, ...]]:
    """The leaves' paths for "muon" and "adam", or nothing if the tree holds no such state."""
    groups: dict[str, tuple[str, ...]] = {}
    for state in filter(_is_muon, jax.tree.leaves(tree, is_leaf=_is_muon)):
        for name in "muon", "adam":
            paths = _trees.by_path(getattr(_first_links(state).get(name), "mu", None))
            groups[name] = (*groups.get(name, ()), *map(keystr, paths))
    return groups
