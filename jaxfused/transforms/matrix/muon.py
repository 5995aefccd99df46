"""Muon: orthogonalized momentum for matrices, beside AdamW for the other leaves."""

from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonState

from jaxfused import _trees, fusion
from jaxfused._types import (
    Hyperparameter,
    Leaf,
    Mask,
    Params,
    PyTree,
    State,
    Transformation,
    Updates,
)
from jaxfused.transforms import adam
from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision
from jaxfused.transforms.common.leafwise import Coefficients, Moment
from jaxfused.transforms.matrix import batches, newton_schulz, views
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


class _Settings(NamedTuple):
    """The checked arguments of the matrices' first link."""

    ns_coeffs: PyTree
    ns_steps: int | jax.Array
    beta: ArrayLike
    eps: ArrayLike
    mu_dtype: np.dtype | None
    nesterov: bool
    adaptive: bool
    preconditioning: str
    consistent_rms: ArrayLike | None
    ns_dtype: np.dtype | None


def _checked_steps(value: Hyperparameter) -> int | jax.Array:
    known = hyperparameters.known_value("ns_steps", value)
    if known is not None and not (known >= 1 and known.is_integer()):
        raise ValueError(f"`ns_steps` must be a whole number of at least 1, but is {value}.")
    return jnp.reshape(value, ()).astype(jnp.int32) if known is None else int(known)


def _checked_coeffs(coeffs: PyTree, steps: int | jax.Array) -> PyTree:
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


def _direction(g: jax.Array, mu: jax.Array, c: Coefficients) -> tuple[jax.Array, ...]:
    mu = c["beta"].average(g, mu)
    return leafwise.corrected_momentum(g, mu, c), mu


def _momentum(settings: _Settings) -> leafwise.Link:
    """Gives the bias-corrected momentum, times the headroom."""

    def make_state(count: jax.Array, mu: PyTree) -> MuonState:
        return MuonState(count, mu, jnp.array(settings.ns_coeffs))

    def coefficients(count: jax.Array) -> Coefficients:
        c = leafwise.rates(beta=settings.beta)
        factors = leafwise.momentum_factors(c["beta"], count, settings.nesterov)
        return c | {name: HEADROOM * factor for name, factor in factors.items()}

    moments = {"mu": Moment(settings.beta, settings.mu_dtype)}
    return leafwise.link(make_state, moments, _direction, coefficients, counter="count")


def _iteration_dtype(settings: _Settings, direction: jax.Array, grad: Leaf, mu: Leaf) -> np.dtype:
    if jnp.iscomplexobj(direction):
        return direction.dtype
    if settings.ns_dtype is not None:
        return settings.ns_dtype
    return mu.dtype if precision.dtype_of(grad) == mu.dtype == jnp.bfloat16 else direction.dtype


def _method(settings: _Settings) -> newton_schulz.Method:
    coeffs = jax.tree.leaves(settings.ns_coeffs)
    is_standard = all(isinstance(x, float) for x in coeffs) and tuple(coeffs) == STANDARD
    rounds_to_bfloat16 = str(jax.default_matmul_precision.value).startswith("BF16")
    may_pair = is_standard and settings.preconditioning == "frobenius" and not rounds_to_bfloat16
    return newton_schulz.Method(settings.preconditioning, may_pair)


def _shape_factor(view: View, consistent_rms: ArrayLike | None) -> ArrayLike:
    if consistent_rms is None:
        return max(1, view.fan_out / view.fan_in) ** 0.5
    return max(view.fan_in, view.fan_out) ** 0.5 * hyperparameters.widen(consistent_rms)


def _orthogonal_momentum(settings: _Settings, matrices: Mapping[KeyPath, View]) -> leafwise.Link:
    momentum = _momentum(settings)

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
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
            None if matrices[path].is_stack else batches.normalizers(x, eps)
            for path, x in wide.items()
        ]
        results = batches.orthogonalize(
            list(narrow.values()),
            factors,
            state.ns_coeffs,
            eps,
            steps=settings.ns_steps,
            views=[matrices[path] for path in wide],
            dtypes=dtypes,
            method=_method(settings),
        )
        orthogonal = dict(zip(wide, results, strict=True))

        def finish(path: KeyPath, direction: jax.Array) -> jax.Array:
            if path not in orthogonal:
                return direction
            x = orthogonal[path].astype(direction.dtype)
            if settings.adaptive:
                x *= jnp.sum(jnp.conj(narrow[path].astype(x.dtype)) * x) / HEADROOM
            factor = _shape_factor(matrices[path], settings.consistent_rms)
            return jnp.asarray(factor).astype(x.dtype) * x

        return jax.tree.map_with_path(finish, directions), state

    return momentum._replace(update=update)


def _split(tree: PyTree, paths: Container[KeyPath]) -> dict[str, Any]:
    """The tree for each optimizer, with holes as `optax.partition` leaves them."""

    def part(wanted: bool) -> PyTree:
        return jax.tree.map_with_path(
            lambda path, x: x if (path in paths) == wanted else optax.MaskedNode(), tree
        )

    return {"muon": part(True), "adam": part(False)}


def _partition(
    numbers: PyTree, parts: Callable[[Mapping[KeyPath, View]], Mapping[str, Transformation]]
) -> Transformation:
    """With the state of `optax.partition`, which itself refuses a gradient of None."""
    parts({})  # So that a bad argument raises now.

    def init(params: Params) -> optax.PartitionState:
        matrices = views.find(numbers, params)
        trees = _split(params, matrices)
        return optax.PartitionState(
            {name: optax.MaskedState(tx.init(trees[name])) for name, tx in parts(matrices).items()}
        )

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        fits = set(getattr(state, "inner_states", ())) == {"muon", "adam"}
        _trees.check_state(state, fits, "`muon`")
        if params is not None:
            _trees.check_paths(updates, params, "params")
        matrices = views.find(numbers, updates if params is None else params)
        grads, leaves = _split(updates, matrices), _split(params, matrices)
        merged, states = {}, {}
        for name, tx in parts(matrices).items():
            inner = state.inner_states[name].inner_state
            part, inner = tx.update(grads[name], inner, leaves[name], **extra_args)
            merged.update(_trees.by_path(part))
            states[name] = optax.MaskedState(inner)
        updates = jax.tree.map_with_path(lambda path, _: merged.get(path), updates)
        return updates, optax.PartitionState(states)

    return Transformation(init, update)


@fusion.optimizer
def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: tuple[ArrayLike, ...] | tuple[tuple[ArrayLike, ...], ...] | str = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: PyTree | Literal["flax", "equinox"] | None = None,
    consistent_rms: ArrayLike | None = None,
    ns_dtype: DTypeLike | None = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Muon: `u = -learning_rate * (s * O + weight_decay * p)` for a matrix.

    `O` is the momentum with its singular values taken near 1 by `ns_steps` of a Newton-Schulz
    iteration. `s` is `sqrt(max(1, fan_out / fan_in))`, or with `consistent_rms` that number times
    `sqrt(max(fan_in, fan_out))`. Other leaves take AdamW, and `explain` lists them. The arguments
    are those of `optax.contrib.muon`, with two additions: `ns_dtype`, and the names of libraries
    as dimension numbers.

    Differs from optax as `scale_by_adam` does, and no square in a norm overflows or underflows.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        ns_coeffs: The iteration's `(a, b, c)`, or a row of them for each step, or "standard" or
            "dion".
        ns_steps: The number of steps of the iteration.
        beta: The decay rate of the momentum.
        eps: Added to the momentum's norm, and Adam's `eps`.
        weight_decay: For the matrices: a number or a schedule, multiplied by the learning rate.
        weight_decay_mask: Which matrices decay, as `mask` in `adamw`.
        mu_dtype: The dtype in which the momentum and Adam's `m` are stored.
        nesterov: Whether the momentum and Adam's `m` look one step ahead.
        adaptive: Whether `O` is scaled by its inner product with the momentum.
        preconditioning: How a matrix is scaled down before the iteration.
        adam_b1: `b1` of AdamW, for the other leaves.
        adam_b2: Its `b2`.
        adam_eps_root: Its `eps_root`.
        adam_weight_decay: Its `weight_decay`.
        adam_learning_rate: Its `learning_rate`, if that differs.
        muon_weight_dimension_numbers: Which leaves are matrices, and along which axes. A tree of
            `optax.contrib.MuonDimensionNumbers` and None, or a function that makes one; or "flax"
            or "equinox" for that library's dense and convolution weights. By default all leaves
            with two axes.
        consistent_rms: The root mean square that each `s * O` should have, such as 0.2.
        ns_dtype: The dtype of the iteration's products. "bfloat16" is the fastest, and lets oblong
            matrices take float16. By default it is bfloat16 where gradient and momentum both are,
            and otherwise at least float32.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Jordan et al., 2024, "Muon: An Optimizer for Hidden Layers in Neural Networks".
            https://kellerjordan.github.io/posts/muon/
        For `consistent_rms`: Liu et al., 2025, "Muon is Scalable for LLM Training".
            https://arxiv.org/abs/2502.16982

    >>> tx, params = jaxfused.muon(0.1), jnp.zeros((2, 2))
    >>> params, state = jaxfused.step(tx, jnp.eye(2) * 1e30, tx.init(params), params)
    >>> print(f"{params[0, 0]:.2f}")
    -0.11
    """
    hyperparameters.check_decay(beta=beta, adam_b1=adam_b1, adam_b2=adam_b2)
    hyperparameters.check_not_negative(eps=eps, adam_eps_root=adam_eps_root)
    hyperparameters.check_finite_or_schedule(adam_weight_decay=adam_weight_decay)
    if adam_learning_rate is not None:
        hyperparameters.check_finite_or_schedule(adam_learning_rate=adam_learning_rate)
    if consistent_rms is not None:
        hyperparameters.check_positive(consistent_rms=consistent_rms)
    if preconditioning not in newton_schulz.PRECONDITIONINGS:
        raise ValueError(
            f"`preconditioning` must be one of {newton_schulz.PRECONDITIONINGS}, "
            f"but is {preconditioning!r}."
        )
    ns_dtype = hyperparameters.storage_dtype("ns_dtype", ns_dtype)
    if ns_dtype is not None and ns_dtype.name not in ("bfloat16", "float32", "float64"):
        raise ValueError(f"`ns_dtype` must be bfloat16, float32 or float64, but is {ns_dtype}.")
    views.check(numbers := muon_weight_dimension_numbers)
    settings = _Settings(
        ns_steps=(steps := _checked_steps(ns_steps)),
        ns_coeffs=_checked_coeffs(ns_coeffs, steps),
        beta=beta,
        eps=eps,
        mu_dtype=hyperparameters.storage_dtype("mu_dtype", mu_dtype),
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        consistent_rms=consistent_rms,
        ns_dtype=ns_dtype,
    )
    adamw = chains.chain(
        adam.scaling(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov=nesterov),
        chains.WeightDecay(adam_weight_decay, None),
        chains.learning_rate(learning_rate if adam_learning_rate is None else adam_learning_rate),
    )
    decay = chains.WeightDecay(weight_decay, weight_decay_mask)
    # The empty link stands where optax scales by shape.
    rest = optax.identity(), decay, chains.learning_rate(learning_rate)

    def parts(matrices: Mapping[KeyPath, View]) -> dict[str, Transformation]:
        first = _orthogonal_momentum(settings, matrices)
        return {"muon": chains.chain(first, *rest), "adam": adamw}

    return _partition(numbers, parts)


def _is_muon(node: PyTree) -> bool:
    return isinstance(node, optax.PartitionState) and any(
        isinstance(x, optax.contrib.MuonState) for x in _first_links(node).values()
    )


def _first_links(state: optax.PartitionState) -> dict[Any, Any]:
    states = {name: masked.inner_state for name, masked in state.inner_states.items()}
    return {name: chain[0] for name, chain in states.items() if type(chain) is tuple and chain}


def groups_in(tree: PyTree) -> dict[str, tuple[str, ...]]:
    """The leaves' paths for "muon" and "adam", or nothing if the tree holds no such state."""
    groups: dict[str, tuple[str, ...]] = {}
    for state in filter(_is_muon, jax.tree.leaves(tree, is_leaf=_is_muon)):
        for name in "muon", "adam":
            paths = _trees.by_path(getattr(_first_links(state).get(name), "mu", None))
            groups[name] = (*groups.get(name, ()), *map(keystr, paths))
    return groups
