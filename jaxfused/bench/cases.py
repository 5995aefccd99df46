"""The benchmark's cases: optimizer steps on trees, and whole train steps."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxfused
from jaxfused._types import PyTree
from jaxfused.bench import (
    formats,
    llama,
    moves,
    perceptrons,
    soaps,
    timing,
    torch_peer,
    trees,
    workloads,
)
from jaxfused.bench.timing import Contestant, Lowered, Program


@dataclasses.dataclass(frozen=True)
class TreeCase:
    """The optimizer step alone."""

    shapes: Callable[[], trees.Shapes]
    workload: workloads.Workload = workloads.CLIP_ADAMW
    dtype: str = "float32"
    donate: bool = True  # If not, each step is a call of its own, since a loop donates its carry.

    has_model = False
    needs = None  # A package.

    @property
    def parameter_bytes(self) -> int:
        return trees.size_bytes(trees.types(self.shapes(), self.dtype))

    @property
    def slowness(self) -> int:
        """A call has this many times fewer steps. For AdamW it then lasts about 50 ms."""
        return max(1, round(self.parameter_bytes / 250e6))

    @property
    def stamina(self) -> int:
        """A round is this many times as long. The host's wait in it varies with the leaves."""
        return max(1, len(self.shapes()) // 100)

    @property
    def tolerance(self) -> float:
        """For the distance from optax, over its size. In bfloat16 optax rounds every operation.

        In float32 torch is up to 1e-5 away, and five steps without weight decay are 5e-5.
        """
        return 3e-5 if self.dtype == "float32" else 0.2

    @property
    def torch(self) -> torch_peer.Peer | None:
        peer = self.workload.torch
        return peer if peer and self.donate and torch_peer.version() else None

    def draw(self, seed: int) -> list[jax.Array]:
        """The parameters have seed 0, and the gradients 1."""
        return trees.draw(self.shapes(), self.dtype, seed)

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        facts = {"leaves": len(self.shapes()), "parameter_bytes": self.parameter_bytes}
        if self.workload.passes is not None:
            facts["floor_bytes"] = self.parameter_bytes * self.workload.passes
        return facts

    def lower(self, steps: int) -> Lowered:
        params = trees.types(self.shapes(), self.dtype)

        @functools.cache
        def lower(init: Callable[..., Any], run: Callable[..., Any], mode: Any) -> Program:
            args = jax.eval_shape(init, params), params
            return Program(run, args, steps, loop=self.donate, donate=self.donate, mode=mode)

        for name, step in self.workload.steps().items():
            yield name, lower(step.init, step.run, step.mode).with_options(step.compiler_options)

    def outcome(self, params: PyTree, grads: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(params)

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        grads, contestants = self.draw(1), {}
        for name, program in programs.items():
            carry = self.workload.steps()[name].init(self.draw(0))
            contestants[name] = program.enter(carry, (grads,), lambda x: self.outcome(x[0], grads))
        return contestants


class MuonCase(TreeCase):
    slowness = 20
    stamina = 5  # Matrix products meet the card's power limit.
    tolerance = 0.05  # Two of the contestants iterate in bfloat16.


class SoapCase(TreeCase):
    """Any basis of a null space is right, so the results agree only in how far they descend."""

    slowness = 10
    tolerance = 0.05
    unchecked = tuple(soaps.SOAP_JAX)  # It keeps its second moment only on the steps of a refresh.

    def outcome(self, params: PyTree, grads: list[jax.Array]) -> list[jax.Array]:
        return [jnp.vdot(x, grad) for x, grad in zip(params, grads, strict=True) if x.ndim == 2]


class EagerCase(TreeCase):
    """`update` and `apply_updates` outside `jit`."""

    slowness = 50
    torch = None

    @property
    def most_bytes(self) -> int:
        """Three contestants keep parameters and moments, and a step makes several trees more."""
        return 20 * self.parameter_bytes

    def lower(self, steps: int) -> Lowered:
        return iter(())

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        params, grads = self.draw(0), self.draw(1)
        return {
            name: timing.calling(step.run, steps, step.init(params), (grads,), lambda x: x[0])
            for name, step in self.workload.steps().items()
        }


_NAMES = "optax", "jaxfused"
_ONE_LINE = *_NAMES, "fuse_fn"
_ON_SMALL_LEAVES = *_NAMES, "flatten"
_IN_BACKWARD = "optax", "fuse_fn", "in_backward"


def _ways_in(
    contestants: Sequence[str], optimizer: Callable[[Any], Any]
) -> dict[str, tuple[optax.GradientTransformation, Callable[[Any], Any]]]:
    """For each contestant, its optimizer, and what goes around its step."""
    txs = {name: optimizer(library) for name, library in workloads.LIBRARIES.items()}
    txs["flatten"] = optax.flatten(txs["optax"])
    ways: dict[str, Any] = {name: (tx, lambda step: step) for name, tx in txs.items()}
    ways["fuse_fn"] = txs["optax"], jaxfused.fuse_fn
    ways["in_backward"] = txs["optax"], jaxfused.fuse_fn(in_backward=True)
    return {name: ways[name] for name in contestants}


@dataclasses.dataclass
class LoopCase:
    """A whole train step. Its outcome is the fall of the loss in the first five."""

    training: Callable[[Any], perceptrons.Training]
    optimizer: Callable[[Any], Any] = workloads.clip_adamw
    needs: str | None = None
    slowness: int = 1
    contestants: Sequence[str] = _NAMES
    loop: bool = True  # If not, each step is a call of its own.

    has_model = True
    stamina = 1
    tolerance = 0.05

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        return {}

    def _start(self, tx: Any) -> tuple[jax.tree_util.Partial, PyTree, jax.Array]:
        """The step, its carry and its inputs. As a `Partial`, a step can leave `eval_shape`."""
        step, state, inputs = self.training(tx)
        loss = jnp.zeros(inputs.shape[:-2])
        return jax.tree_util.Partial(step), (state, jnp.int32(0), loss, loss + 0), inputs

    def lower(self, steps: int) -> Lowered:
        start = jax.disable_jit()(self._start)  # JAX refuses to nest a `jit` with compiler options.
        for name, (tx, wrap) in _ways_in(self.contestants, self.optimizer).items():
            step, *args = jax.eval_shape(functools.partial(start, tx))
            step = _keeping_loss(wrap(step.func))
            yield name, Program(step, args, steps, loop=self.loop, donate=True)

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        contestants = {}
        for name, (tx, _) in _ways_in(self.contestants, self.optimizer).items():
            _, carry, inputs = self._start(tx)
            contestants[name] = programs[name].enter(carry, (inputs,), lambda x: [x[2] - x[3]])
        return contestants


def _keeping_loss(step: Callable[..., Any]) -> Callable[..., Any]:
    def run(carry: PyTree, inputs: jax.Array) -> Any:
        state, count, first, early = carry
        state, loss = step(state, inputs)
        return (
            state,
            count + 1,
            jnp.where(count == 0, loss, first),
            jnp.where(count < 5, loss, early),
        )

    return run


@dataclasses.dataclass
class TrainCase:
    """Forward pass, backward pass and optimizer, through Flax's `TrainState`."""

    model: str
    optimizer: Callable[[Any], Any] = workloads.clip_adamw
    loop: bool = True  # If not, each step is a call of its own, as in most training scripts.
    contestants: Sequence[str] = _NAMES

    needs = "flax"
    slowness = 10
    stamina = 1
    has_model = True

    @property
    def tolerance(self) -> float:
        """For `early_loss`. Rounding alone has put ResNet's 1.3% apart."""
        return 0.04 if self.model == "resnet50" else 0.02

    def facts(self, programs: dict[str, Program]) -> dict[str, Any]:
        """Gradients and moments are known by their parameter's size. Few activations have one."""
        if self.loop:
            return {}  # XLA takes some moves out of a loop, so a count would not be for a step.
        return {"moves": {name: moves.count(x.text, self._sizes) for name, x in programs.items()}}

    def lower(self, steps: int) -> Lowered:
        from jaxfused.bench import models

        model, *self._batch = getattr(models, self.model)()
        variables = models.draw(model, self._batch[0])
        self._sizes = {x.size for x in jax.tree.leaves(variables["params"])}
        self._starts = {}
        for name, (tx, wrap) in _ways_in(self.contestants, self.optimizer).items():
            start = functools.partial(models.start, model, variables, tx)
            self._starts[name] = start
            step, args = wrap(models.train_step), (jax.eval_shape(start), *self._batch)
            yield name, Program(step, args, steps, loop=self.loop, donate=True)

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        return {
            name: program.enter(self._starts[name](), self._batch, lambda state: [state.early_loss])
            for name, program in programs.items()
        }


# `lower` leaves the large arrays to `enter`, since a case then waits beside others for the card.
Case = TreeCase | LoopCase | TrainCase | formats.FormatCase

_SCANNED_LLAMA = llama.Llama(tokens=2048, texts=2, scanned=True, flash=True)
_MUON_LLAMA = dataclasses.replace(_SCANNED_LLAMA, layers=16, vocabulary=128256, dtype="float32")


def _in_backward(optimizer: Callable[[Any], Any]) -> LoopCase:
    """In a loop of steps XLA copies some stacks, which would slow only the peers."""
    training = _SCANNED_LLAMA.training
    return LoopCase(training, optimizer, slowness=20, contestants=_IN_BACKWARD, loop=False)


# Those that are slow to compile come early, so that a full run does not end by waiting for one.
# Two with the same matrix products stand far apart, so that XLA times the algorithms only once.
CASES: dict[str, Case] = {
    "soap-gpt2": SoapCase(trees.gpt2_matrices, soaps.WORKLOAD),
    "muon-gpt2": MuonCase(trees.gpt2_matrices, workloads.MUON),
    "muon-llama": MuonCase(trees.llama_matrices, workloads.MUON),
    "muon-1600": MuonCase(functools.partial(trees.gpt2_matrices, 1600), workloads.MUON),
    "muon-experts": MuonCase(trees.experts, workloads.MUON_ON_STACKS),
    "train-llama": LoopCase(
        llama.Llama(layers=8).training, workloads.plain_adamw, slowness=5, contestants=_ONE_LINE
    ),
    "train-llama-muon": LoopCase(_MUON_LLAMA.training, workloads.muon_on_layers, slowness=20),
    "train-gpt2": TrainCase("gpt2", contestants=_ONE_LINE),
    "train-resnet50": TrainCase("resnet50", contestants=(*_ONE_LINE, "flatten")),
    "in-backward": _in_backward(workloads.plain_adamw),
    "soap-perceptron": SoapCase(trees.deep_perceptron, soaps.WORKLOAD),
    "gpt2": TreeCase(trees.gpt2, workloads.WITH_ALL_SETUPS),
    "resnet50": TreeCase(trees.resnet50, workloads.WITH_ALL_SETUPS),
    "lora": TreeCase(trees.lora, workloads.WITH_ALL_SETUPS),
    "llama": TreeCase(trees.llama),
    "llama-not-donated": TreeCase(trees.llama, donate=False),
    **{f"llama-{name}": formats.FormatCase(trees.llama, name) for name in formats.NAMES},
    "train-mlp": LoopCase(perceptrons.plain, contestants=(*_ONE_LINE, "flatten")),
    "train-mlp-sgd": LoopCase(perceptrons.plain, workloads.plain_sgd, contestants=_ON_SMALL_LEAVES),
    **{
        f"train-{name}-{count}-seeds": LoopCase(
            functools.partial(perceptrons.seeds, count=count, widths=widths),
            contestants=_ON_SMALL_LEAVES,
        )
        for name, widths, counts in [
            ("mlp", perceptrons.TINY, (1, 8, 256, 1024)),
            ("wide", perceptrons.WIDE, (1, 64, 1024)),
        ]
        for count in counts
    },
    "train-nnx": LoopCase(perceptrons.nnx, needs="flax", slowness=4),
    "train-equinox": LoopCase(perceptrons.equinox, needs="equinox", slowness=4),
    "normuon-gpt2": MuonCase(trees.gpt2_matrices, workloads.NORMUON),
    "normuon-llama": MuonCase(trees.llama_matrices, workloads.NORMUON),
    **{
        f"train-resnet50-{name}": TrainCase("resnet50", optimizer, loop, _ON_SMALL_LEAVES)
        for name, optimizer, loop in [
            ("momentum", workloads.momentum_sgd, True),
            ("calls", workloads.clip_adamw, False),
            ("momentum-calls", workloads.momentum_sgd, False),
        ]
    },
    "in-backward-clip": _in_backward(workloads.clip_adamw),
    **{
        f"missed-{name}": TreeCase(trees.gpt2, workload)
        for name, workload in workloads.MISSED.items()
    },
    "gpt2-no-clip": TreeCase(trees.gpt2, workloads.ADAMW),
    "gpt2-bfloat16-no-clip": TreeCase(trees.gpt2, workloads.ADAMW, dtype="bfloat16"),
    "one-leaf-no-clip": TreeCase(trees.one_leaf, workloads.ADAMW),
    "gpt2-stacked": TreeCase(trees.gpt2_stacked),
    "gpt2-mixed": TreeCase(trees.gpt2, dtype="mixed"),
    "gpt2-not-donated": TreeCase(trees.gpt2, workloads.WITH_FLATTEN, donate=False),
    "gpt2-eager": EagerCase(trees.gpt2, workloads.WITH_FLATTEN),
    "seeds": TreeCase(trees.seeds, workloads.OVER_SEEDS),
    "llama-logged-layers": TreeCase(trees.llama_stacked, workloads.LOGGED_LAYERS),
    "resnet50-unitwise": TreeCase(trees.resnet50, workloads.UNITWISE),
    "mlp": TreeCase(trees.mlp, workloads.WITH_ALL_SETUPS),
    "mlp-eager": EagerCase(trees.mlp, workloads.WITH_FLATTEN),
    **{f"gpt2-{name}": TreeCase(trees.gpt2, workload) for name, workload in workloads.MORE.items()},
    **{
        f"mesh-{name}": TreeCase(trees.gpt2, workload)
        for name, workload in workloads.MESHES.items()
    },
}
