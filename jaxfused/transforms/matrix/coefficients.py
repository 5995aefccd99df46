"""The coefficients of the Newton-Schulz iteration: the named ones, and checks of a user's own."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused._types import Hyperparameter, PyTree
from jaxfused.transforms.common import hyperparameters

STANDARD = (3.4445, -4.7750, 2.0315)
_DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., 2025, arXiv 2505.16932. Any number of leading rows will do, and the last repeats.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# Against rounding, the paper divides the matrix by this before the iteration, and again before
# each step but those with the last row.
_SAFETY = 1.01
_DIVISORS = _SAFETY**2, *[_SAFETY] * 6, 1.0
POLAR_EXPRESS = tuple(
    (a / s, b / s**3, c / s**5) for (a, b, c), s in zip(_POLAR_EXPRESS, _DIVISORS, strict=True)
)
_PRESETS = {"standard": STANDARD, "dion": _DION, "polar_express": POLAR_EXPRESS}


def checked_steps(value: Hyperparameter) -> int | jax.Array:
    known = hyperparameters.known_value("ns_steps", value)
    if known is not None and not (known >= 1 and known.is_integer()):
        raise ValueError(f"`ns_steps` must be a whole number of at least 1, but is {value}.")
    return jnp.reshape(value, ()).astype(jnp.int32) if known is None else int(known)


def checked_coeffs(coeffs: PyTree, steps: int | jax.Array) -> PyTree:
    if isinstance(coeffs, str):
        if coeffs not in _PRESETS:
            raise ValueError(f"`ns_coeffs` may name one of {tuple(_PRESETS)}, but is {coeffs!r}.")
        coeffs = _PRESETS[coeffs]
    if coeffs is POLAR_EXPRESS:
        return coeffs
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


def are_standard(coeffs: PyTree) -> bool:
    numbers = jax.tree.leaves(coeffs)
    return all(isinstance(x, float) for x in numbers) and tuple(numbers) == STANDARD
