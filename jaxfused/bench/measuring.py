"""What the process of one case does: it compiles beside others, and is timed in its turn."""

import concurrent.futures
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxfused
from jaxfused.bench import timing, torch_peer
from jaxfused.bench.cases import CASES, Case, TreeCase
from jaxfused.bench.timing import Contestant, Program


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int
    rounds: int
    jobs: int
    tune_together: bool


@jax.jit
def _squares(x: jax.Array, reference: jax.Array) -> jax.Array:
    x, reference = x.astype(jnp.float32).reshape(reference.shape), reference.astype(jnp.float32)
    return jnp.stack([jnp.sum((x - reference) ** 2), jnp.sum(reference**2)])


def _distance(leaves: Sequence[jax.Array], reference: Sequence[jax.Array]) -> float:
    apart, size = sum(map(_squares, leaves, reference), jnp.zeros(2))
    return float(jnp.sqrt(apart / size))


def round_steps(case: Case, asked: int) -> int:
    """In whole periods of an optimizer that has some."""
    period = getattr(case, "period", 1)
    return -(-asked // (case.slowness * period)) * period


def _heats(case: Case, programs: dict[str, Program], steps: int) -> Iterator[dict[str, Contestant]]:
    """The groups that are timed together, each built once the one before it is done.

    On an H200 plain optax took up to 0.3 microseconds longer a kernel in cases that had torch.
    Further CUDA streams are the likely cause, so whatever brings some into the process comes last.
    """
    late = {who: x for who, x in programs.items() if x.compiler_options}
    yield case.enter({who: x for who, x in programs.items() if who not in late}, steps)
    if late:
        yield case.enter(late, steps)
    if isinstance(case, TreeCase) and case.torch and torch_peer.version():
        yield {"torch": torch_peer.enter(case.torch, case.draw(0), case.draw(1), steps)}


def measure(case: Case, programs: dict[str, Program], steps: int, rounds: int) -> dict[str, Any]:
    """The case's facts and times. Raises `ValueError` if a contestant disagrees with optax."""
    facts, results = case.facts(programs), {}
    for heat in _heats(case, programs, steps):
        for who in heat:
            heat[who].advance(1)
        if "optax" in heat:
            reference = list(map(jnp.copy, heat["optax"].outcome()))  # Its next step donates them.
        distances = {who: _distance(x.outcome(), reference) for who, x in heat.items()}
        for who, distance in distances.items():
            if not distance <= case.tolerance and who not in getattr(case, "unchecked", ()):
                raise ValueError(
                    f"{who} is {distance:.2g} from optax; {case.tolerance} is allowed."
                )
        for who, result in timing.race(heat, steps, rounds).items():
            results[who] = result | {"distance_from_optax": distances[who]}
        heat.clear()  # The next heat needs the memory.
    return facts | {"contestants": results}


def prepare_case(name: str, settings: Settings, cache: str) -> Callable[[], dict[str, Any]]:
    """A task for `workers`. All cases share the folder `cache`.

    It keeps XLA's timings of algorithms, and the small programs that draw and compare arrays,
    which would take seconds of every turn. It keeps no contestant, whose compile time is a result.
    """
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    case = CASES[name]
    steps = round_steps(case, settings.steps)
    programs = case.lower(steps)
    compiles_in_turn = case.is_autotuned and not settings.tune_together

    def compile_all() -> None:
        # One after another, contestants get the same algorithms for the products that they share.
        threads = 1 if case.is_autotuned else settings.jobs
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            list(pool.map(Program.compile, programs.values()))

    def finish() -> dict[str, Any]:
        if compiles_in_turn:
            compile_all()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        return measure(case, programs, steps, settings.rounds)

    if not compiles_in_turn:
        compile_all()
    if isinstance(case, TreeCase) and case.torch and torch_peer.version():
        torch_peer.load_optimizers()
    for thread in threading.enumerate():
        if thread.name == "jaxfused":  # Lowering started it to compile a kernel.
            thread.join()
    return finish


def prepare_card(settings: Settings) -> Callable[[], dict[str, Any]]:
    """A task for `workers`, whose result says what the cases run on."""
    versions = {module.__name__: module.__version__ for module in (jaxfused, jax, optax)}
    facts = {
        "device": jax.devices()[0].device_kind,
        "versions": versions | {"torch": torch_peer.version()},
    }
    return lambda: {
        **facts,
        "bandwidth_bytes_per_s": timing.bandwidth_bytes_per_s(settings.steps, settings.rounds),
    }
