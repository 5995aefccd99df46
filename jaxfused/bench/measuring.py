"""What the process of one case does: it compiles beside others, and is timed in its turn."""

import dataclasses
import functools
import importlib
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxfused
from jaxfused.bench import timing, torch_peer, trees, workers
from jaxfused.bench.cases import CASES, Case, EagerCase, TreeCase
from jaxfused.bench.timing import Contestant, Program, Rounds

Heat = dict[str, Contestant]
Measure = Callable[[], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int
    rounds: Rounds
    jobs: int


@functools.partial(jax.jit, compiler_options=trees.IN_ORDER)
def _squares(x: jax.Array, reference: jax.Array) -> jax.Array:
    x, reference = x.astype(jnp.float32).reshape(reference.shape), reference.astype(jnp.float32)
    return jnp.stack([jnp.sum((x - reference) ** 2), jnp.sum(reference**2)])


def _distance(leaves: Sequence[jax.Array], reference: Sequence[jax.Array]) -> float:
    leaves = jax.device_put(leaves, jax.devices()[0])  # As torch's are, to share compiled code.
    apart, size = sum(map(_squares, leaves, reference), jnp.zeros(2))
    return float(jnp.sqrt(apart / size))


def round_steps(case: Case, asked: int) -> int:
    """In whole periods of an optimizer that has some."""
    period = case.workload.period if isinstance(case, TreeCase) else 1
    return -(-asked // (case.slowness * period)) * period


def _heats(case: Case, programs: dict[str, Program], steps: int) -> Iterator[Heat]:
    """The groups that are timed together, each built once the one before it is done.

    Once torch has replayed a CUDA graph, every kernel of XLA's in that process takes longer: on an
    H200, optax's step on GPT-2 went from 1.44 to 1.57 ms. So torch comes last. Concurrent graphs
    bring streams of their own too, and come after the plain ones.
    """
    late = {who: x for who, x in programs.items() if x.compiler_options}
    yield case.enter({who: x for who, x in programs.items() if who not in late}, steps)
    if late:
        yield case.enter(late, steps)
    if isinstance(case, TreeCase) and (peer := case.torch):
        yield {"torch": torch_peer.enter(peer, case.draw(0), case.draw(1), steps)}


def _checked(case: Case, heats: Iterator[Heat]) -> Iterator[tuple[Heat, dict[str, float]]]:
    """Each heat after one call, with the distances from optax."""
    for heat in heats:
        for who in heat:
            heat[who].advance(1)
        if "optax" in heat:
            reference = list(map(jnp.copy, heat["optax"].outcome()))  # Its next step donates them.
        distances = {who: _distance(x.outcome(), reference) for who, x in heat.items()}
        checked = distances.keys() - getattr(case, "unchecked", ())
        if not all(distances[who] <= case.tolerance for who in checked):
            # If all are as far, it is the reference that is wrong.
            found = ", ".join(f"{who} is {x:.2g}" for who, x in distances.items())
            worst = max(sorted(checked), key=lambda who: np.nan_to_num(distances[who], nan=np.inf))
            pairs = enumerate(zip(heat[worst].outcome(), reference, strict=True))
            places = [i for i, (x, y) in pairs if not _distance([x], [y]) <= case.tolerance]
            where = f" The leaves of {worst} that differ are {places}." if reference[1:] else ""
            raise ValueError(f"{found} from optax; {case.tolerance} is allowed.{where}")
        yield heat, distances


def set_up(case: Case, programs: dict[str, Program], steps: int, rounds: Rounds) -> Measure:
    """Puts the first heat on the card. A contestant that disagrees with optax is a `ValueError`."""
    facts, heats = case.facts(programs), _checked(case, _heats(case, programs, steps))
    first, rounds = next(heats), rounds._replace(seconds=rounds.seconds * case.stamina)

    def measure() -> dict[str, Any]:
        results = {}
        for heat, distances in itertools.chain([first], heats):
            for who, result in timing.race(heat, steps, rounds).items():
                results[who] = result | {"distance_from_optax": distances[who]}
            heat.clear()  # The next heat needs the memory.
        return facts | {"contestants": results}

    return measure


def _share_of_card(case: Case, programs: Collection[Program]) -> float:
    """At most, since the allocator doubles its pool. Infinite where that is not known."""
    if not (memory := jax.devices()[0].memory_stats()):
        return math.inf
    if isinstance(case, EagerCase):
        return 2 * case.most_bytes / memory["bytes_limit"]
    kept = sum(x.argument_bytes for x in programs if not x.compiler_options)
    passing = max(x.temporary_bytes + x.fresh_bytes for x in programs)
    return 2 * (kept + passing) / memory["bytes_limit"]


def compile_case(case: Case, steps: int, threads: int) -> dict[str, Program]:
    """Threads compile, which needs no Python, while this one lowers.

    Nothing may set a variable of the environment meanwhile, or XLA can fail to start `ptxas`.
    Importing Mosaic GPU or torch does, so one comes before and the other after.
    """
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")

    def compile_after(earlier: list[Future[None]], program: Program) -> None:
        wait(earlier)
        program.compile()

    programs: dict[str, Program] = {}
    compiles: list[Future[None]] = []
    with ThreadPoolExecutor(threads) as pool:
        for name, program in case.lower(steps):
            programs[name] = program
            # The others then get the algorithms that XLA has chosen for the first.
            first = compiles[:1] if case.has_model else []
            compiles.append(pool.submit(compile_after, first, program))
            if threads == 1:  # Its compile time is then a result.
                wait(compiles)
    for done in compiles:
        done.result()
    for thread in threading.enumerate():
        if thread.name == "jaxfused":  # Lowering started it to compile a kernel.
            thread.join()
    return programs


def prepare_case(name: str, settings: Settings, cache: str, claim: workers.Claim) -> Measure:
    """A task for `workers`. All cases share the folder `cache`.

    It keeps XLA's timings of algorithms, and the small programs that draw and compare arrays.
    It keeps no contestant, whose compile time is a result.
    """
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    case = CASES[name]
    steps = round_steps(case, settings.steps)
    programs = compile_case(case, steps, settings.jobs)
    if settings.jobs > 1:  # They have then waited for each other, and through pauses.
        for program in programs.values():
            program.compile_s = None
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if isinstance(case, TreeCase) and case.torch:
        torch_peer.load_optimizers()
    start = functools.partial(set_up, case, programs, steps, settings.rounds)
    share = _share_of_card(case, programs.values())
    if share > 1:
        return lambda: start()()
    claim(share)  # Setting up takes as long as timing, so it is done while the others compile.
    return start()


def prepare_card(settings: Settings, _: workers.Claim) -> Measure:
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
