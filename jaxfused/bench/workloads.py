"""What a step does to a tree: for optax, for jaxfused and, where it has the like, for torch."""

import dataclasses
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxfused
from jaxfused._types import Params, PyTree, Updates
from jaxfused.bench import meshes
from jaxfused.bench.torch_peer import Peer

LIBRARIES: dict[str, Any] = {"optax": optax, "jaxfused": jaxfused}
# The contestants that are optax: as it comes, under `optax.flatten`, and that with `_CONCURRENT`.
OPTAX_SETUPS = "optax", "flatten", "flatten-concurrent"
# Kernels that do not depend on each other may then overlap in XLA's CUDA graphs. Without
# `flatten` that is never optax's fastest set-up on an H200, and it can triple the time.
_CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
_RATE, _WEIGHT_DECAY, _MAX_NORM = 1e-4, 0.1, 1.0
_SGD_RATE = 1e-2  # Large enough for a wrong update to show in the parameters.


class Step(NamedTuple):
    """`carry = run(carry, grads)`, from `init(params)`. A carry starts with the parameters."""

    init: Callable[[Any], Any]
    run: Callable[[Any, Any], Any]
    mode: meshes.Mode | None = None
    compiler_options: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """`passes` counts the arrays, each of the parameters' size, that a step must read or write."""

    steps: Callable[[], dict[str, Step]]
    passes: int | None
    torch: Peer | None = None
    period: int = 1  # The steps differ, and repeat after this many.


def unchanged(tx: optax.GradientTransformation) -> Step:
    def run(carry: PyTree, grads: Updates) -> Any:
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return Step(lambda params: (params, tx.init(params)), run)


def _from_each_library(make: Callable[[Any], Any]) -> Callable[[], dict[str, Step]]:
    return lambda: {name: unchanged(make(library)) for name, library in LIBRARIES.items()}


def _named(name: str, *args: Any, **options: Any) -> Callable[[], dict[str, Step]]:
    return _from_each_library(lambda library: getattr(library, name)(*args, **options))


def clip_adamw(
    library: ModuleType, wrap: Callable[[Any], Any] = lambda tx: tx, **clip_options: Any
) -> optax.GradientTransformation:
    adamw = wrap(library.adamw(_RATE, weight_decay=_WEIGHT_DECAY))
    return optax.chain(library.clip_by_global_norm(_MAX_NORM, **clip_options), adamw)


def _with_flatten() -> dict[str, Step]:
    """It trades launches for passes, so it wins only where launches or the host are the limit."""
    return CLIP_ADAMW.steps() | {"flatten": unchanged(optax.flatten(clip_adamw(optax)))}


def _with_all_setups() -> dict[str, Step]:
    """Ours is slow to lower and quick to compile, so it comes last, while the others compile."""
    steps = _with_flatten()
    steps["flatten-concurrent"] = steps["flatten"]._replace(compiler_options=_CONCURRENT)
    return {name: steps[name] for name in (*OPTAX_SETUPS, "jaxfused")}


def plain_adamw(library: ModuleType) -> optax.GradientTransformation:
    return library.adamw(_RATE, weight_decay=_WEIGHT_DECAY)


def plain_sgd(library: ModuleType) -> optax.GradientTransformation:
    return library.sgd(_SGD_RATE)


def momentum_sgd(library: ModuleType) -> optax.GradientTransformation:
    return library.sgd(_SGD_RATE, 0.9)


def _last_axes(tree: PyTree) -> Any:
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), tree)


def _muon() -> dict[str, Step]:
    options: dict[str, Any] = {"consistent_rms": 0.2, "muon_weight_dimension_numbers": _last_axes}
    return {
        "optax": unchanged(optax.contrib.muon(_SGD_RATE, **options)),
        "jaxfused": unchanged(jaxfused.muon(_SGD_RATE, **options)),
        "bfloat16": unchanged(jaxfused.muon(_SGD_RATE, **options, ns_dtype="bfloat16")),
    }


def _by_neuron() -> optax.GradientTransformation:
    """NorMuon's own link, which optax lacks, leaf by leaf."""

    def scaled(x: jax.Array, nu: jax.Array) -> jax.Array:
        y = x / (jnp.sqrt(nu)[None] + 1e-8)
        return y * (max(1, x.shape[1] / len(x)) ** 0.5 * jnp.linalg.norm(x) / jnp.linalg.norm(y))

    def update(updates: Updates, state: PyTree, params: Params = None) -> Any:
        state = jax.tree.map(lambda x, nu: 0.95 * nu + 0.05 * (x * x).mean(0), updates, state)
        return jax.tree.map(scaled, updates, state), state

    return optax.GradientTransformation(lambda tree: jax.tree.map(lambda x: 0 * x[0], tree), update)


def _normuon() -> dict[str, Step]:
    """On noise all neurons are alike, so Muon has nearly the same result."""
    first = optax.contrib.scale_by_muon(weight_dimension_numbers=_last_axes)
    links = first, _by_neuron(), optax.scale(-_SGD_RATE)
    return {
        "optax": unchanged(optax.chain(*links)),
        "jaxfused": unchanged(jaxfused.normuon(_SGD_RATE)),
        "muon": unchanged(jaxfused.muon(_SGD_RATE)),
    }


def muon_on_layers(library: ModuleType) -> optax.GradientTransformation:
    """For the parameters of `llama.Llama`."""

    def matrices(params: Params) -> Any:
        def of_layer(layer: list[Any]) -> list[Any]:
            return [None, None, *_last_axes(layer[2:])]

        return dict.fromkeys(params) | {"layers": list(map(of_layer, params["layers"]))}

    muon = getattr(library, "contrib", library).muon
    return muon(1e-3, muon_weight_dimension_numbers=matrices)


def _wrapped(wrapper: Callable[..., Any], *args: Any) -> Callable[[], dict[str, Step]]:
    return lambda: {
        "optax": unchanged(wrapper(clip_adamw(optax), *args)),
        "jaxfused": unchanged(jaxfused.fuse(wrapper(clip_adamw(jaxfused), *args))),
    }


def _optaxs_own(name: str, *args: Any) -> Callable[[], dict[str, Step]]:
    def steps() -> dict[str, Step]:
        tx = getattr(optax, name)(*args)
        return {"optax": unchanged(tx), "jaxfused": unchanged(jaxfused.fuse(tx))}

    return steps


def _guarded() -> dict[str, Step]:
    scale = 8.0  # GPT-2's gradients are then still clipped, so all three have the same result.
    unscaled = optax.chain(optax.scale(1 / scale), clip_adamw(optax))
    guard = jaxfused.skip_nonfinite(clip_adamw(jaxfused), loss_scale=jaxfused.DynamicScale(scale))
    return {
        "optax": unchanged(optax.apply_if_finite(unscaled, 100)),
        "jaxfused": unchanged(guard),
        "unguarded": unchanged(clip_adamw(jaxfused)),
    }


def _logged() -> dict[str, Step]:
    """The same code, with optax's optimizer, under plain `jit` and under `fuse_fn`."""
    tx = clip_adamw(optax)

    def init(params: Params) -> Any:
        norms = [jnp.zeros(()) for _ in range(3)]
        return params, tx.init(params), jax.tree.map(jnp.copy, params), norms

    def run(carry: PyTree, grads: Updates) -> Any:
        params, state, average, _ = carry
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        new = params, state, optax.incremental_update(params, average, 1e-3)
        norms = [optax.tree.norm(tree) for tree in (grads, updates, params)]
        return *optax.tree.where(jnp.isfinite(norms[0]), new, carry[:3]), norms

    return {"optax": Step(init, run), "jaxfused": Step(init, jaxfused.fuse_fn(run))}


def _logged_layers() -> dict[str, Step]:
    """For `trees.llama_stacked`: the same code under plain `jit` and under `fuse_fn`."""
    tx = clip_adamw(optax)

    def of_layers(tree: PyTree) -> list[jax.Array]:
        return [jnp.linalg.norm(x.reshape(len(x), -1), axis=1) for x in tree[1:-1]]

    def init(params: Params) -> Any:
        return params, tx.init(params), [of_layers(params), of_layers(params)]

    def run(carry: PyTree, grads: Updates) -> Any:
        params, state, _ = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, [of_layers(grads), of_layers(updates)]

    return {"optax": Step(init, run), "jaxfused": Step(init, jaxfused.fuse_fn(run))}


def _over_seeds() -> dict[str, Step]:
    def mapped(library: ModuleType, wrap: Callable[[Any], Any] = lambda tx: tx) -> Step:
        tx = optax.chain(library.clip_by_global_norm(_MAX_NORM), library.adam(_RATE))
        init, run, *_ = unchanged(wrap(tx))
        return Step(jax.vmap(init), jax.vmap(run))

    steps = {name: mapped(library) for name, library in LIBRARIES.items()}
    return steps | {"flatten": mapped(optax, optax.flatten)}


def _unitwise() -> dict[str, Step]:
    def clipped(adam: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.chain(optax.adaptive_grad_clip(0.01), adam)

    return {
        "optax": unchanged(clipped(optax.adam(_RATE))),
        "jaxfused": unchanged(jaxfused.fuse(clipped(jaxfused.adam(_RATE)))),
        "flatten": unchanged(clipped(optax.flatten(optax.adam(_RATE)))),  # The clip needs shapes.
    }


def _under_mesh(mode: meshes.Mode) -> Callable[[], dict[str, Step]]:
    def placed(tx: optax.GradientTransformation) -> Step:
        init, run, *_ = unchanged(tx)
        if mode == "pmap":
            return Step(init, lambda carry, g: run(carry, jax.lax.pmean(g, meshes.AXIS)), mode)
        return Step(init, run, mode)

    axis_name = meshes.AXIS if mode == "shard-map" else None
    return lambda: {
        "optax": placed(clip_adamw(optax)),
        "jaxfused": placed(clip_adamw(jaxfused, axis_name=axis_name)),
        "unsharded": unchanged(clip_adamw(jaxfused)),
    }


def _missed(wrap: Callable[[Any], Any]) -> Callable[[], dict[str, Step]]:
    """A wrapper with no `fuse` around it, so that the update falls to XLA."""
    return _from_each_library(lambda library: wrap(clip_adamw(library)))


def _logged_updates() -> dict[str, Step]:
    def logging(tx: optax.GradientTransformation) -> Step:
        def run(carry: PyTree, grads: Updates) -> Any:
            params, state, _ = carry
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, optax.tree.norm(updates)

        return Step(lambda params: (params, tx.init(params), jnp.zeros(())), run)

    return {name: logging(clip_adamw(library)) for name, library in LIBRARIES.items()}


def _lookahead() -> dict[str, Step]:
    def synced(step: Step) -> Step:
        def init(params: Params) -> Any:
            return step.init(optax.LookaheadParams(params, jax.tree.map(jnp.copy, params)))

        return step._replace(init=init)

    steps = _missed(lambda tx: optax.lookahead(tx, 5, 0.5))()
    return {name: synced(step) for name, step in steps.items()}


_FUSED = {"lr": _RATE, "fused": True, "capturable": True}
_TORCH_ADAMW = _FUSED | {"weight_decay": _WEIGHT_DECAY}
_TORCH_SGD = {"lr": _SGD_RATE, "fused": True}

ADAMW = Workload(_named("adamw", _RATE, weight_decay=_WEIGHT_DECAY), 7, Peer("AdamW", _TORCH_ADAMW))
CLIP_ADAMW = Workload(_from_each_library(clip_adamw), 8, Peer("AdamW", _TORCH_ADAMW, _MAX_NORM))
WITH_FLATTEN = dataclasses.replace(CLIP_ADAMW, steps=_with_flatten)
WITH_ALL_SETUPS = dataclasses.replace(CLIP_ADAMW, steps=_with_all_setups)
MORE = {
    "sgd": Workload(_from_each_library(plain_sgd), 3, Peer("SGD", _TORCH_SGD)),
    "momentum": Workload(
        _from_each_library(momentum_sgd), 5, Peer("SGD", _TORCH_SGD | {"momentum": 0.9})
    ),
    "adam": Workload(_named("adam", _RATE), 7, Peer("Adam", _FUSED)),
    "amsgrad": Workload(_named("amsgrad", _RATE), 9, Peer("Adam", _FUSED | {"amsgrad": True})),
    "adagrad": Workload(
        _named("adagrad", _SGD_RATE),
        5,
        Peer("Adagrad", {"lr": _SGD_RATE, "initial_accumulator_value": 0.1, "foreach": True}),
    ),
    "rmsprop": Workload(
        _named("rmsprop", _RATE, eps_in_sqrt=False),
        5,
        Peer("RMSprop", {"lr": _RATE, "alpha": 0.9, "foreach": True, "capturable": True}),
    ),
    "adan": Workload(_named("adan", _RATE), 11),
    "lion": Workload(_named("lion", _RATE), 5),
    "lamb": Workload(_named("lamb", 1e-3, weight_decay=_WEIGHT_DECAY), 10),
    "guard": Workload(_guarded, 8),
    "logged": Workload(_logged, 10),
    "apply-if-finite": Workload(_wrapped(optax.apply_if_finite, 100), 8),
    "multi-steps": Workload(_wrapped(optax.MultiSteps, 4), 11, period=4),
    "novograd": Workload(_optaxs_own("novograd", _SGD_RATE), 6),
    "adafactor": Workload(_optaxs_own("adafactor", _SGD_RATE), 6),
    "sm3": Workload(_optaxs_own("sm3", _SGD_RATE), 5),
}
LOGGED_LAYERS = Workload(_logged_layers, 8)
OVER_SEEDS = Workload(_over_seeds, 8)
UNITWISE = Workload(_unitwise, 9)
_TORCH_MUON = {"lr": _SGD_RATE, "weight_decay": 0.0, "adjust_lr_fn": "match_rms_adamw"}
MUON = Workload(_muon, None, Peer("Muon", _TORCH_MUON))
MUON_ON_STACKS = Workload(_muon, None)  # torch takes only matrices.
NORMUON = Workload(_normuon, None)
MESHES = {mode: Workload(_under_mesh(mode), 8) for mode in typing.get_args(meshes.Mode)}
MISSED = {
    "ema": Workload(_missed(lambda tx: optax.chain(tx, optax.ema(0.9))), None),
    "apply-if-finite": Workload(_missed(lambda tx: optax.apply_if_finite(tx, 100)), None),
    "multi-steps": Workload(_missed(lambda tx: optax.MultiSteps(tx, 4)), None, period=4),
    "logged": Workload(_logged_updates, None),
    "lookahead": Workload(_lookahead, None, period=5),
}
