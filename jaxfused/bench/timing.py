"""Compiles contestants, and times them in turn."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._types import PyTree
from jaxfused.bench import meshes

# The host spends milliseconds on a call with hundreds of buffers. Short calls are therefore made
# several times in a row, so that it prepares one while the device runs another.
_ROUND_S, _MOST_REPEATS = 0.3, 10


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
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        step = meshes.spread(step, args, mode)

        def looped(carry: PyTree, *constants: PyTree) -> Any:
            def body(_: jax.Array, values: PyTree) -> Any:
                # Without the barrier XLA would hoist the gradients' norm out of the loop.
                carry, constants = lax.optimization_barrier(values)
                return step(carry, *constants), constants

            return lax.fori_loop(0, steps, body, (carry, constants))[0]

        self._calls, self._mode = 1 if loop else steps, mode
        self.compiler_options = compiler_options
        started = time.perf_counter()
        jitted = jax.jit(looped if loop else step, donate_argnums=(0,) if donate else ())
        self._lowered = jitted.lower(*meshes.place(args, mode))
        self._compile_s = time.perf_counter() - started

    def compile(self) -> None:
        started = time.perf_counter()
        self._compiled = self._lowered.compile(self.compiler_options)
        self._compile_s += time.perf_counter() - started

    def text(self) -> str:
        """The compiled program."""
        return self._compiled.as_text() or ""

    def enter(
        self, carry: PyTree, constants: PyTree, outcome: Callable[[Any], list[jax.Array]]
    ) -> Contestant:
        carry, constants = meshes.place((carry, constants), self._mode)
        memory = self._compiled.memory_analysis()
        return dataclasses.replace(
            calling(self._compiled, self._calls, carry, constants, outcome),
            compile_s=self._compile_s,
            temporary_bytes=None if memory is None else memory.temp_size_in_bytes,
            kernels=self.text().count('custom_call_target="mosaic_gpu'),
        )


def _seconds(contestant: Contestant, repeats: int) -> float:
    started = time.perf_counter()
    contestant.advance(repeats)
    return time.perf_counter() - started


def _repeats(contestant: Contestant) -> int:
    """Its calls warm the contestant up too. Under a mesh, the first two are slow."""
    seconds = _seconds(contestant, 1)
    if seconds < _ROUND_S:
        seconds = _seconds(contestant, 1)
    return min(_MOST_REPEATS, math.ceil(_ROUND_S / seconds))


def race(
    contestants: Mapping[str, Contestant], steps: int, rounds: int
) -> dict[str, dict[str, Any]]:
    """Wall time a step. The contestants take turns, so that a drifting clock touches all alike."""
    times_ms: dict[str, list[float]] = {name: [] for name in contestants}
    repeats = {name: _repeats(contestant) for name, contestant in contestants.items()}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            times_ms[name].append(_seconds(contestant, repeats[name]) * 1e3 / steps / repeats[name])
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


def bandwidth_bytes_per_s(steps: int, rounds: int) -> float:
    """What a plain elementwise pass moves, over an array far larger than the cache."""
    x = jax.random.uniform(jax.random.key(0), (2**22 if jax.default_backend() == "cpu" else 2**29,))
    moved_bytes = 2 * x.nbytes
    program = Program(lambda x: jnp.float32(0.5) - x, (x,), steps, loop=True, donate=True)
    program.compile()
    contestant = program.enter(x, (), list)
    return moved_bytes / race({"pass": contestant}, steps, rounds)["pass"]["median_ms"] * 1e3
