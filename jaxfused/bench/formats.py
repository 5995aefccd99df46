"""The cases for bfloat16 parameters and gradients in each storage format, with their memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

import jaxfused
from jaxfused.bench import trees, workloads
from jaxfused.bench.timing import Contestant, Lowered, Program

_FORMATS: dict[str, Callable[[Any], Any]] = {
    "24-int8": lambda tx: jaxfused.master_weights(jaxfused.compact(tx), bits=24),
    "32-float32": jaxfused.master_weights,
    "rounded-int8": lambda tx: jaxfused.stochastic_rounding(jaxfused.compact(tx)),
}
NAMES = tuple(_FORMATS)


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


@dataclasses.dataclass(frozen=True)
class FormatCase:
    shapes: Callable[[], trees.Shapes]
    format: str

    has_model = False
    needs = None
    slowness = 10
    tolerance = 0.1  # The formats round at random.

    @property
    def stamina(self) -> int:
        """With 8 bits an H200 draws more than its power limit, and slows down once a second."""
        return 10 if "int8" in self.format else 1

    @property
    def _entries(self) -> dict[str, _Entry]:
        shapes = tuple(self.shapes())
        return {"optax": _Entry(shapes, None), "jaxfused": _Entry(shapes, self.format)}

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        """The peak is through `init` and a call, less the gradients. A CPU reports none.

        A process's peak cannot be reset, so only ours has one, from before optax starts.
        """
        ours = self._entries["jaxfused"]
        carry, grads = ours.types()
        count = optax.tree.size(grads)
        memory = {
            name: {"stored": trees.size_bytes(x.types()[0]) / count}
            for name, x in self._entries.items()
        }
        ours.enter(programs["jaxfused"]).advance(1)
        if used := jax.devices()[0].memory_stats():
            memory["jaxfused"]["peak"] = (
                used["peak_bytes_in_use"] - trees.size_bytes(grads)
            ) / count
        floor_bytes = 2 * trees.size_bytes((carry, grads))
        return {"leaves": len(grads), "floor_bytes": floor_bytes, "bytes_a_parameter": memory}

    def lower(self, steps: int) -> Lowered:
        for name, entry in self._entries.items():
            yield name, Program(entry.step.run, entry.types(), steps, loop=True, donate=True)

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        return {name: entry.enter(programs[name]) for name, entry in self._entries.items()}
