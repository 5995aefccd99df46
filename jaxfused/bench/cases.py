"""The benchmark's cases: optimizer steps on trees, and whole train steps."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused.bench import formats, moves, torch_peer, trees, workloads
from jaxfused.bench.timing import Contestant, Program


@dataclasses.dataclass(frozen=True)
class TreeCase:
    """The optimizer step alone."""

    shapes: Callable[[], trees.Shapes]
    workload: workloads.Workload = workloads.CLIP_ADAMW
    dtype: str = "float32"
    donate: bool = True  # If not, each step is a call of its own, since a loop donates its carry.

    compiles_alone = False
    slowness = 1  # A round has this many times fewer steps.

    @property
    def tolerance(self) -> float:
        """For the distance from optax, over its size. In bfloat16 optax rounds every operation."""
        return 1e-3 if self.dtype == "float32" else 0.2

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        parameters = sum(map(math.prod, self.shapes()))
        parameter_bytes = parameters * jnp.dtype(self.dtype).itemsize
        facts = {"leaves": len(self.shapes()), "parameter_bytes": parameter_bytes}
        if self.workload.passes is not None:
            facts["floor_bytes"] = parameter_bytes * self.workload.passes
        return facts

    def lower(self, steps: int) -> dict[str, Program]:
        params = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes()]

        def lower(step: workloads.Step) -> Program:
            args = jax.eval_shape(step.init, params), params
            return Program(
                step.run, args, steps, loop=self.donate, donate=self.donate, mode=step.mode
            )

        return {name: lower(step) for name, step in self.workload.steps().items()}

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        draw = functools.partial(trees.draw, self.shapes(), self.dtype)
        grads, contestants = draw(1), {}
        for name, program in programs.items():
            carry = self.workload.steps()[name].init(draw(0))
            contestants[name] = program.enter(
                carry, (grads,), lambda carry: jax.tree.leaves(carry[0])
            )
        if any(step.mode for step in self.workload.steps().values()):
            for contestant in contestants.values():
                contestant.advance()  # Under a mesh the second call is slow too.
        if self.donate and self.workload.torch and torch_peer.version():
            contestants["torch"] = torch_peer.enter(self.workload.torch, draw(0), grads, steps)
        return contestants


class MuonCase(TreeCase):
    compiles_alone = True  # XLA times matrix algorithms as it compiles.
    slowness = 20
    tolerance = 0.1  # Two of the contestants iterate in bfloat16.


@dataclasses.dataclass
class TrainCase:
    """Forward pass, backward pass and optimizer, through Flax's `TrainState`."""

    model: str
    optimizer: Callable[[Any], Any] = workloads.clip_adamw
    loop: bool = True  # If not, each step is a call of its own, as in most training scripts.

    slowness = 1
    compiles_alone = True  # XLA times matrix and convolution algorithms as it compiles.
    tolerance = 0.02  # For `early_loss`.

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        """Gradients and moments are known by their parameter's size. Few activations have one."""
        if self.loop:
            return {}  # XLA takes some moves out of a loop, so a count would not be for a step.
        return {"moves": {name: moves.count(x.text(), self._sizes) for name, x in programs.items()}}

    def lower(self, steps: int) -> dict[str, Program]:
        from jaxfused.bench import models

        model, *self._batch = getattr(models, self.model)()
        variables = jax.jit(model.init)(trees.key(0), self._batch[0][:1])
        self._sizes = {x.size for x in jax.tree.leaves(variables["params"])}
        self._states = {
            name: models.start(model, variables, self.optimizer(library))
            for name, library in workloads.LIBRARIES.items()
        }
        lower = functools.partial(Program, models.train_step, loop=self.loop, donate=True)
        return {name: lower((state, *self._batch), steps) for name, state in self._states.items()}

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        return {
            name: program.enter(
                self._states.pop(name), self._batch, lambda state: [state.early_loss]
            )
            for name, program in programs.items()
        }


CASES: dict[str, TreeCase | TrainCase | formats.FormatCase] = {
    "gpt2": TreeCase(trees.gpt2),
    "resnet50": TreeCase(trees.resnet50),
    "lora": TreeCase(trees.lora),
    "llama": TreeCase(trees.llama),
    "llama-not-donated": TreeCase(trees.llama, donate=False),
    **{f"llama-{name}": formats.FormatCase(trees.llama, name) for name in formats.NAMES},
    "gpt2-no-clip": TreeCase(trees.gpt2, workloads.ADAMW),
    "gpt2-bfloat16-no-clip": TreeCase(trees.gpt2, workloads.ADAMW, dtype="bfloat16"),
    "one-leaf-no-clip": TreeCase(trees.one_leaf, workloads.ADAMW),
    "mlp": TreeCase(trees.mlp),
    **{f"gpt2-{name}": TreeCase(trees.gpt2, workload) for name, workload in workloads.MORE.items()},
    **{
        f"mesh-{name}": TreeCase(trees.gpt2, workload)
        for name, workload in workloads.MESHES.items()
    },
    **{
        f"missed-{name}": TreeCase(trees.gpt2, workload)
        for name, workload in workloads.MISSED.items()
    },
    "muon-gpt2": MuonCase(trees.gpt2_matrices, workloads.MUON),
    "muon-llama": MuonCase(trees.llama_matrices, workloads.MUON),
    "train-gpt2": TrainCase("gpt2"),
    "train-resnet50": TrainCase("resnet50"),
    "train-resnet50-momentum": TrainCase("resnet50", workloads.momentum_sgd),
    "train-resnet50-calls": TrainCase("resnet50", loop=False),
    "train-resnet50-momentum-calls": TrainCase("resnet50", workloads.momentum_sgd, loop=False),
}
