"""What is known, when a function is traced, about how it should run."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Literal, TypeAlias

Implementation: TypeAlias = Literal["pallas", "xla"] | None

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
    """A parameter of the primitive. Its lowering rule makes the choice."""

    implementation: Implementation
    miss: str | None = None  # Why the kernels would not pay, if that is known already.
    updates: int = 0  # This many leading results are updates, which a kernel should not write.
    elements: int = 0  # The size of all the updates, before any were dropped.
    members: int = 1  # Of the `vmap`s around it, all together.
    layers: int = 1  # If it runs in a backward `scan`, on each of these in turn.
    passes: int = 1  # How often the step runs its backward pass.
    pruned: bool = False  # Whether JAX has dropped the results that nobody uses.
    imposed: bool = False  # Whether `implementation` comes from a function around this one.
    hidden_cast: bool = False
    in_cond: bool = False  # Whether a fused function around this one had to keep a `cond` between.
    emulate: bool = dataclasses.field(default_factory=_emulating.get)

    @property
    def is_forced(self) -> bool:
        return self.implementation == "pallas"
