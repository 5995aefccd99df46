"""NorMuon: Muon whose update is normalized for each output neuron."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Mask, Params, PyTree, State, Transformation, Updates
from jaxfused.transforms.common import chains, hyperparameters, leafwise, norms, precision
from jaxfused.transforms.common.norms import AxisName
from jaxfused.transforms.matrix import momentum, muon
from jaxfused.transforms.matrix.coefficients import STANDARD
from jaxfused.transforms.matrix.muon import Coeffs, Preconditioning, Views
from jaxfused.transforms.matrix.views import View


class NorMuonState(NamedTuple):
    """`nu` has each matrix's shape without its reduction axes, and is at least float32."""

    nu: PyTree


def _or_one(divisor: jax.Array) -> jax.Array:
    return jnp.where(divisor == 0, 1, divisor)


@functools.partial(jax.jit, static_argnums=0)  # So that leaves of one shape are traced once.
def _normalized(
    view: View, x: jax.Array, old: jax.Array, scalars: leafwise.Coefficients
) -> tuple[jax.Array, jax.Array]:
    """The update and the new `nu`. The update's norm follows from its neurons' mean squares."""
    squares = jnp.mean(leafwise.square(x).real, view.reduction, keepdims=True)
    c = jax.tree.map(lambda x: jnp.asarray(x).astype(squares.dtype), scalars)
    nu = c["beta2"].average(squares, lax.expand_dims(old, view.reduction).astype(squares.dtype))
    inverse = 1 / _or_one(jnp.sqrt(nu) + c["eps"])

    def rms(squares: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.mean(squares, view.output, keepdims=True))

    wanted = c["rms"] if "rms" in c else muon.width_factor(view) * rms(squares)
    factors = inverse * (wanted / _or_one(rms(squares * inverse * inverse)))
    return x * factors.astype(x.dtype), precision.typed_like(nu.squeeze(view.reduction), old)


def _by_neuron(
    beta2: ArrayLike, eps: ArrayLike, consistent_rms: ArrayLike | None, matrices: Views
) -> optax.GradientTransformation:
    def zeros(path: KeyPath, x: Leaf) -> jax.Array:
        # From the parameter, so that its type has the parameter's sharding.
        return jnp.zeros_like(jnp.any(x, matrices[path].reduction), norms.dtype_of([x]))

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        _trees.check_state(state, isinstance(state, NorMuonState), "`normuon`")
        scalars = leafwise.rates(beta2=beta2) | {"eps": hyperparameters.widen(eps)}
        if consistent_rms is not None:
            scalars["rms"] = hyperparameters.widen(consistent_rms)
        nus = _trees.by_path(state.nu)

        def scaled(path: KeyPath, x: jax.Array) -> jax.Array:
            if x.size:
                x, nus[path] = _normalized(matrices[path], x, nus[path], scalars)
            return x

        updates = jax.tree.map_with_path(scaled, updates)
        return updates, NorMuonState(jax.tree.map_with_path(lambda path, _: nus[path], state.nu))

    return optax.GradientTransformation(
        lambda params: NorMuonState(jax.tree.map_with_path(zeros, params)), update
    )


@fusion.optimizer
def normuon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Coeffs = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    *,
    beta2: ArrayLike = 0.95,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: PyTree | Literal["flax", "equinox"] | None = None,
    consistent_rms: ArrayLike | None = None,
    ns_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """NorMuon: `u = -learning_rate * (s * O / (sqrt(nu) + eps) + weight_decay * p)` for a matrix.

    `O` is as in `muon`, and `nu` is a moving average of its mean square for each output neuron.
    `s` gives each matrix's step the norm that it has in `muon`, so that Muon's learning rate
    carries over. With `consistent_rms` it gives the step that root mean square. Other leaves
    take AdamW.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        ns_coeffs: As in `muon`.
        ns_steps: As in `muon`.
        beta: As in `muon`.
        eps: Added to the momentum's norm and to `sqrt(nu)`, and Adam's `eps`.
        weight_decay: As in `muon`.
        weight_decay_mask: As in `muon`.
        mu_dtype: As in `muon`.
        beta2: The decay rate of `nu`.
        nesterov: As in `muon`.
        adaptive: As in `muon`.
        preconditioning: As in `muon`.
        adam_b1: As in `muon`.
        adam_b2: As in `muon`.
        adam_eps_root: As in `muon`.
        adam_weight_decay: As in `muon`.
        adam_learning_rate: As in `muon`.
        muon_weight_dimension_numbers: As in `muon`. The neurons lie along the output axes.
        consistent_rms: The root mean square of each `s * O / sqrt(nu)`. The paper's is 0.2.
        ns_dtype: As in `muon`, but bfloat16 is never the default, and gains no speed.
        axis_name: As in `muon`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Li et al., 2025, "NorMuon: Making Muon more efficient and scalable".
            https://arxiv.org/abs/2510.05491

    Examples:
        >>> tx, params = jaxfused.normuon(1.0, consistent_rms=0.2), jnp.zeros((1, 2))
        >>> params, state = jaxfused.step(tx, jnp.array([[1.0, -100]]), tx.init(params), params)
        >>> print(params.round(3))
        [[-0.2  0.2]]
    """
    hyperparameters.check_decay(beta2=beta2)
    if consistent_rms is not None:
        hyperparameters.check_positive(consistent_rms=consistent_rms)
    settings = momentum.checked(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov,
        adaptive,
        preconditioning,
        ns_dtype,
        axis_name,
    )._replace(needs_range=True)
    others = muon.AdamW(adam_b1, adam_b2, adam_eps_root, adam_weight_decay, adam_learning_rate)
    decay = chains.WeightDecay(weight_decay, weight_decay_mask)
    scaling = functools.partial(_by_neuron, beta2, eps, consistent_rms)
    return muon.beside_adamw(
        settings, scaling, decay, learning_rate, others, muon_weight_dimension_numbers
    )
