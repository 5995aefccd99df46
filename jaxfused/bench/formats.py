"""The cases for bfloat16 parameters and gradients in each storage format, with their memory."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

import jax
import optax

import jaxfused
from jaxfused._types import PyTree
from jaxfused.bench import trees, workloads
from jaxfused.bench.timing import Contestant, Program

_FORMATS: dict[str, Callable[[Any], Any]] = {
    "24-int8": lambda tx: jaxfused.master_weights(jaxfused.compact(tx), bits=24),
    "32-float32": jaxfused.master_weights,
    "rounded-int8": lambda tx: jaxfused.stochastic_rounding(jaxfused.compact(tx)),
}
NAMES = tuple(_FORMATS)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class _Entry:
    """Clip + AdamW on a tree: ours in a format or, without one, optax's in float32."""

    shapes: tuple[tuple[int, ...], ...]
    format: str | None

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.format else "float32"

    @property
    def step(self) -> workloads.Step:
        if self.format is None:
            return workloads.unchanged(workloads.clip_adamw(optax))
        return workloads.unchanged(workloads.clip_adamw(jaxfused, _FORMATS[self.format]))

    def types(self) -> tuple[Any, Any]:
        """Of parameters and state, and of the gradients."""
        params = trees.types(self.shapes, self.dtype)
        return jax.eval_shape(self.step.init, params), params

    def enter(self, program: Program) -> Contestant:
        params, grads = (trees.draw(self.shapes, self.dtype, seed) for seed in (0, 1))
        return program.enter(self.step.init(params), (grads,), lambda carry: carry[0])


def _peak_bytes(entry: _Entry) -> int:
    """The most device memory in use, through `init` and two steps, less the gradients."""
    program = Program(entry.step.run, entry.types(), 2, loop=False, donate=True)
    program.compile()
    entry.enter(program).advance(1)
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] - _bytes(entry.types()[1])


@functools.cache
def _peak(entry: _Entry) -> int | None:
    """In a process of its own, since a peak cannot be reset. A CPU reports none."""
    if not jax.devices()[0].memory_stats():
        return None
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_bytes, entry).result()


@dataclasses.dataclass(frozen=True)
class FormatCase:
    shapes: Callable[[], trees.Shapes]
    format: str

    compiles_alone = False
    needs = None
    slowness = 1
    tolerance = 0.1  # The formats round at random.

    @property
    def _entries(self) -> dict[str, _Entry]:
        shapes = tuple(self.shapes())
        return {"optax": _Entry(shapes, None), "jaxfused": _Entry(shapes, self.format)}

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        carry, grads = self._entries["jaxfused"].types()
        count, memory = optax.tree.size(grads), {}
        for name, entry in self._entries.items():
            peak = _peak(entry)
            memory[name] = {
                "stored": _bytes(entry.types()[0]) / count,
                "peak": peak and peak / count,
            }
        floor_bytes = 2 * _bytes((carry, grads))
        return {"leaves": len(grads), "floor_bytes": floor_bytes, "bytes_a_parameter": memory}

    def lower(self, steps: int) -> dict[str, Program]:
        return {
            name: Program(entry.step.run, entry.types(), steps, loop=True, donate=True)
            for name, entry in self._entries.items()
        }

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        return {name: entry.enter(programs[name]) for name, entry in self._entries.items()}
