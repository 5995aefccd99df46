"""Compiles contestants, and times them in turn."""

import copy
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._types import PyTree
from jaxfused.bench import meshes

_MOST_REPEATS = 30
_LONG_CALL_S = 0.3  # The wait for the host is about a hundredth of this.


class Rounds(NamedTuple):
    """How many are timed, and how long short calls are repeated in each."""

    number: int
    seconds: float


@dataclasses.dataclass
class Contestant:
    """`advance(n)` runs n times `steps` steps and waits. `outcome` is checked against optax's."""

    advance: Callable[[int], None]
    outcome: Callable[[], list[jax.Array]]
    compile_s: float | None = None
    temporary_bytes: int | None = None
    kernels: int | None = None


def calling(
    step: Callable[..., Any],
    calls: int,
    carry: PyTree,
    constants: PyTree,
    outcome: Callable[[Any], list[jax.Array]],
) -> Contestant:
    """A contestant whose steps take this many calls of `carry = step(carry, *constants)`."""

    def advance(repeats: int) -> None:
        nonlocal carry
        for _ in range(repeats * calls):
            carry = step(carry, *constants)
        jax.block_until_ready(carry)

    return Contestant(advance, lambda: outcome(carry))


class Program:
    """`carry = step(carry, *constants)`, many times, and what it costs to compile."""

    def __init__(
        self,
        step: Callable[..., Any],
        args: PyTree,
        steps: int,
        *,
        loop: bool,
        donate: bool,
        mode: meshes.Mode | None = None,
    ) -> None:
        step = meshes.spread(step, args, mode)

        def looped(carry: PyTree, *constants: PyTree) -> Any:
            def body(_: jax.Array, values: PyTree) -> Any:
                # Without the barrier XLA would hoist the gradients' norm out of the loop.
                carry, constants = lax.optimization_barrier(values)
                return step(carry, *constants), constants

            return lax.fori_loop(0, steps, body, (carry, constants))[0]

        self._calls, self._mode = 1 if loop else steps, mode
        self.compiler_options: dict[str, Any] | None = None
        started = time.perf_counter()
        jitted = jax.jit(looped if loop else step, donate_argnums=(0,) if donate else ())
        self._lowered = jitted.lower(*meshes.place(args, mode))
        self._lower_s = time.perf_counter() - started

    def with_options(self, compiler_options: dict[str, Any] | None) -> Self:
        """A twin that shares this one's lowering."""
        twin = copy.copy(self)
        twin.compiler_options = compiler_options
        return twin

    def compile(self) -> None:
        started = time.perf_counter()
        self._compiled = self._lowered.compile(self.compiler_options)
        self.compile_s: float | None = self._lower_s + time.perf_counter() - started
        self.text = self._compiled.as_text() or ""
        memory: Any = self._compiled.memory_analysis()
        self.argument_bytes: int = memory.argument_size_in_bytes
        self.temporary_bytes: int = memory.temp_size_in_bytes
        self.fresh_bytes: int = memory.output_size_in_bytes - memory.alias_size_in_bytes

    def enter(
        self, carry: PyTree, constants: PyTree, outcome: Callable[[Any], list[jax.Array]]
    ) -> Contestant:
        carry, constants = meshes.place((carry, constants), self._mode)
        return dataclasses.replace(
            calling(self._compiled, self._calls, carry, constants, outcome),
            compile_s=self.compile_s,
            temporary_bytes=self.temporary_bytes,
            kernels=self.text.count('custom_call_target="mosaic_gpu'),
        )


# Each is lowered only when it is asked for, so that the ones before it can compile meanwhile.
Lowered = Iterator[tuple[str, Program]]


def _seconds(contestant: Contestant, repeats: int) -> float:
    started = time.perf_counter()
    contestant.advance(repeats)
    return time.perf_counter() - started


def _rounds(contestant: Contestant, round_s: float) -> Iterator[float]:
    """Runs one round after another, and gives the seconds of a call in each.

    The device idles while the host prepares a round's first call, which takes 9 ms for LoRA's tree.
    Later calls are prepared while the device works, as in training. So a short first call is not
    counted: the time of a call alone is taken off the round's.
    """
    alone_s = _seconds(contestant, 1)
    if alone_s >= _LONG_CALL_S:
        yield alone_s
        while True:
            yield _seconds(contestant, 1)
    alone_s = min(alone_s, _seconds(contestant, 1))
    repeats = min(_MOST_REPEATS, math.ceil(round_s / alone_s))
    while True:
        yield (_seconds(contestant, 1 + repeats) - alone_s) / repeats


def race(
    contestants: Mapping[str, Contestant], steps: int, rounds: Rounds
) -> dict[str, dict[str, Any]]:
    """Wall time a step. The contestants take turns, so that a drifting clock touches all alike."""
    times_ms: dict[str, list[float]] = {name: [] for name in contestants}
    timers = {name: _rounds(contestant, rounds.seconds) for name, contestant in contestants.items()}
    for _ in range(rounds.number):
        for name, timer in timers.items():
            times_ms[name].append(next(timer) * 1e3 / steps)
    return {
        name: {
            "median_ms": statistics.median(times),
            "min_ms": min(times),
            "max_ms": max(times),
            "compile_s": contestants[name].compile_s,
            "temporary_bytes": contestants[name].temporary_bytes,
            "kernels": contestants[name].kernels,
        }
        for name, times in times_ms.items()
    }


def bandwidth_bytes_per_s(steps: int, rounds: Rounds) -> float:
    """What a plain elementwise pass moves, over an array far larger than the cache."""
    x = jax.random.uniform(jax.random.key(0), (2**22 if jax.default_backend() == "cpu" else 2**29,))
    moved_bytes = 2 * x.nbytes
    program = Program(lambda x: jnp.float32(0.5) - x, (x,), steps, loop=True, donate=True)
    program.compile()
    contestant = program.enter(x, (), list)
    return moved_bytes / race({"pass": contestant}, steps, rounds)["pass"]["median_ms"] * 1e3
