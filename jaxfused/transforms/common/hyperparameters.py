"""Checks and reads hyperparameters. Traced values pass, since they have no value yet."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from jaxfused._trees import is_numeric
from jaxfused._types import Hyperparameter
from jaxfused._warnings import warn


def known_value(name: str, value: Hyperparameter) -> float | None:
    """A scalar hyperparameter as a float, or None if it is traced."""
    if not is_numeric(value) or np.size(value) != 1 or jnp.iscomplexobj(value):
        raise TypeError(f"`{name}` must be a real number, but is {value!r}.")
    return None if isinstance(value, jax.core.Tracer) else float(np.asarray(value).item())


def check(need: str, holds: Callable[[float], bool], /, **values: Hyperparameter) -> None:
    """Raises, with the argument's name, unless each value that is known is as `need` says."""
    for name, value in values.items():
        if (known := known_value(name, value)) is not None and not holds(known):
            raise ValueError(f"`{name}` must be {need}, but is {known}.")


check_not_negative = functools.partial(check, "0 or more", lambda x: x >= 0)
check_positive = functools.partial(check, "more than 0", lambda x: x > 0)
check_share = functools.partial(check, "from 0 to 1", lambda x: 0 <= x <= 1)


def check_finite_or_schedule(**values: Hyperparameter | optax.Schedule) -> None:
    for name, value in values.items():
        if not (callable(value) or is_numeric(value)):
            raise TypeError(f"`{name}` must be a number or a schedule, but is {value!r}.")
        if not callable(value) and np.size(value) == 1:
            check("finite", math.isfinite, **{name: value})


def check_decay(*, may_be_one: bool = False, **values: Hyperparameter) -> None:
    """A moving average's decay rate lies in [0, 1). It may be 1 if no bias is corrected."""
    for name, value in values.items():
        if _is_narrow(value):
            known_value(name, value)
            warn(
                f"`{name}` is {value.dtype}, so it is read as the shortest decimal below 1 that "
                "rounds to it: bfloat16's 1 as 0.999. For the exact value, give "
                "`optax.inject_hyperparams` `hyperparam_dtype=jnp.float32`.",
                UserWarning,
            )
        elif may_be_one:
            check_share(**{name: value})
        else:  # Above that limit, float32 makes it 1.
            need = "at least 0 and less than 1 in float32"
            check(need, lambda x: 0 <= x < 1 - 2.0**-25, **{name: value})


def is_slow(decay: Hyperparameter) -> bool:
    """Whether a bfloat16 average with this decay rate could stick if rounded to nearest.

    A JAX array may be traced or changed later, and the state's dtype must not depend on that.
    """
    return isinstance(decay, jax.Array) or (known_value("decay", decay) or 0) > 0.9


def correction(decay: Hyperparameter, count: jax.Array) -> jax.Array:
    """The factor that removes a moving average's bias towards its start at zero."""
    decay = jnp.asarray(decay)
    return 1 / (1 - decay ** count.astype(decay.dtype))


def _is_narrow(value: Hyperparameter) -> bool:
    dtype = getattr(value, "dtype", np.dtype(float))
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widen(value: Hyperparameter) -> Hyperparameter:
    """A scalar in at least float32. Python numbers stay, so that `1 - value` is exact."""
    if isinstance(value, int | float):
        return float(value)
    value = jnp.reshape(value, ())
    is_wide = jnp.issubdtype(value.dtype, jnp.floating) and not _is_narrow(value)
    return value if is_wide else value.astype(jnp.float32)


def decay_rate(value: Hyperparameter) -> Hyperparameter:
    """`widen`; but one in 16 bits is the shortest decimal below 1 that rounds to it.

    `optax.inject_hyperparams` rounds to the parameters' dtype, and bfloat16 makes 0.999 into 1.
    """
    rate = wide = widen(value)
    if _is_narrow(value):
        limits = jnp.finfo(value.dtype)
        for power in 1e4, 1e3, 1e2, 1e1:
            decimal = jnp.minimum(jnp.round(wide * power), power - 1) / power
            fits = lax.reduce_precision(decimal, limits.nexp, limits.nmant) == wide
            rate = jnp.where(fits, wide + lax.stop_gradient(decimal - wide), rate)
    return rate


def epsilon(value: Hyperparameter) -> Hyperparameter:
    """`widen`; but a float16 zero is the 1e-8 that `optax.inject_hyperparams` rounds to it."""
    wide = widen(value)
    is_float16 = getattr(value, "dtype", None) == jnp.float16
    return jnp.where(wide == 0, 1e-8, wide) if is_float16 else wide


def storage_dtype(name: str, dtype: DTypeLike | None) -> np.dtype | None:
    """A requested dtype of state, checked."""
    if dtype is None:
        return None
    try:
        canonical = jax.dtypes.canonicalize_dtype(dtype)
    except TypeError as error:
        raise TypeError(f"`{name}` must be a dtype, but is {dtype!r}.") from error
    if not jnp.issubdtype(canonical, jnp.inexact):
        raise ValueError(f"`{name}` must be a floating-point dtype, but is {canonical}.")
    return np.dtype(canonical)
