"""What is known, when a function is traced, about how it should run; and why kernels are missed."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Literal, TypeAlias

Implementation: TypeAlias = Literal["pallas", "xla"] | None

_FUSE_IT = (
    "Wrap the whole chain in `jaxfused.fuse`, or use `jaxfused.step`, or put all that follows the "
    "gradients under `jaxfused.fuse_fn`."
)
ACCEPT_IT = "Pass `implementation='xla'` to accept that."

NO_PARAMS = (
    "`update` got no `params`, so a kernel cannot write them. Pass `params`, or use "
    "`jaxfused.step`."
)
OUTSIDE_JIT = (
    "`update` was called outside `jit`. Put it and `apply_updates` under one `jit`, or use "
    "`jaxfused.step`."
)
UPDATES_USED = (
    "the updates are used for more than `params + updates`: they are logged, returned, changed by "
    f"a later transformation, or applied beyond a `jit` or `cond`. {_FUSE_IT}"
)
CONTROL_FLOW = (
    "its updates leave a `cond` that spares work on some steps, or whose branches hold work that "
    f"the kernels cannot do. {ACCEPT_IT}"
)
OLD_OR_NEW = (
    "`jnp.where` chooses between its results and their old values afterwards, in a pass of its "
    "own. Put the update and the choice under `jaxfused.fuse_fn`."
)
NEEDS_VALUES = (
    "it branches on a value or hands one to NumPy, so it cannot be traced. Use `jnp` throughout."
)
NOT_PRUNED = (
    "JAX ran no dead-code pass here (as under `keep_unused=True`, or in a `while_loop` before JAX "
    "0.12), so it is unknown whether the updates are needed. Use `jaxfused.step` or "
    "`jaxfused.fuse_fn`."
)
UNKNOWN_JAX = "`optax.apply_updates` cannot be followed on this JAX. Use `jaxfused.step`."
EFFECTS = (
    "the function has effects (a debug print, a callback or a mutable array). Move them out of it."
)
VMAP = f"the kernels have no rule for `vmap`. {ACCEPT_IT}"
GRAD = f"the kernels have no rule for differentiation. {ACCEPT_IT}"
UNPLACED = (
    "it is not known how XLA will shard some leaves, or their shards are uneven, hold partial sums "
    "or split a group of `compact` (see `group_size`). Give the parameters a `NamedSharding` with "
    "`jax.device_put` or `in_shardings`. If they have one, state the gradients' with "
    "`jax.lax.with_sharding_constraint`."
)
SYMBOLIC = f"the kernels need static shapes. {ACCEPT_IT}"
NOT_CUDA = f"the kernels need a program for NVIDIA GPUs alone. {ACCEPT_IT}"
DEBUGGING = (
    "`jax_disable_jit`, `jax_debug_nans` or `jax_debug_infs` runs it one operation at a time."
)
SUMS_IN_COND = (
    "On plain XLA: the sums in a `cond` whose other work is there too. A kernel for them alone "
    "would keep XLA from merging the branches."
)
HIDDEN_CAST = (
    "A gradient is widened inside a nested `jit` or `remat`, so the wide copy reaches memory. "
    "Differentiate the loss without its own `jit`, or cast the parameters outside the `remat`."
)

_emulating = contextvars.ContextVar("jaxfused_emulating", default=False)


@contextlib.contextmanager
def emulate_kernels() -> Iterator[None]:
    """For tests: what is traced inside takes a GPU's route anywhere, on the `jnp` executor."""
    token = _emulating.set(True)
    try:
        yield
    finally:
        _emulating.reset(token)


def check_implementation(implementation: object) -> None:
    if implementation not in (None, "pallas", "xla"):
        raise ValueError(
            f"`implementation` must be None, 'pallas' or 'xla', but is {implementation!r}."
        )


@dataclasses.dataclass(frozen=True)
class Route:
    implementation: Implementation
    miss: str | None = None  # Why the kernels would not pay, if that is known already.
    updates: int = 0  # This many leading results are updates, which a kernel should not write.
    elements: int = 0  # The size of all the updates, before any were dropped.
    pruned: bool = False  # Whether JAX has dropped the results that nobody uses.
    imposed: bool = False  # Whether `implementation` comes from a function around this one.
    hidden_cast: bool = False
    in_cond: bool = False  # Whether a fused function around this one had to keep a `cond` between.
    emulate: bool = dataclasses.field(default_factory=_emulating.get)
