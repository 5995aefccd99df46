"""Work that is due only on some steps, and costs the others nothing."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def when(work: Callable[[T], T], is_due: jax.Array, state: T) -> T:
    """`work(state) if is_due else state`, as a loop that runs at most once.

    XLA would copy the state in the idle branch of a `cond`, and `vmap` would run both branches.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros_like(carry[0]), work(carry[1])),
        (is_due, state),
    )[1]


@when.defjvp
def _(
    work: Callable[[T], T], primals: tuple[jax.Array, T], tangents: tuple[object, T]
) -> tuple[T, T]:
    """A loop has no reverse derivative."""
    branching = functools.partial(lax.cond, primals[0], work, lambda state: state)
    return jax.jvp(branching, primals[1:], tangents[1:])
