"""Compiles for NVIDIA cards that are not there: XLA and ptxas run in full, and nothing else does.

    def lower(devices, size):  # At the top of a module, since another process imports it.
        x = placed(jax.ShapeDtypeStruct((size,), "float32"), devices)
        return jax.jit(fn).lower(x)

    compile_for("sm_90", lower, 1024).temporary_bytes

Each card has its own process. LLVM aborts on an instruction that a card lacks, and Mosaic GPU keeps
what it has compiled, whichever card that was for.
"""

import atexit
import concurrent.futures
import dataclasses
import importlib.metadata
import multiprocessing
import os
import warnings

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfused import NotFusedWarning
from jaxfused.fusion import report
from tests.support import hlo

# For each card, the shared memory that a block may ask for, in kB.
CARDS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
_PLUGINS = "jax-cuda12-plugin", "jax-cuda13-plugin"
_processes = {}


@dataclasses.dataclass(frozen=True)
class Compiled:
    text: str = dataclasses.field(repr=False)  # The HLO, after all of XLA's passes.
    temporary_bytes: int  # On one device.
    report: report.Report
    warnings: tuple  # The message of each `NotFusedWarning`.

    @property
    def kernels(self):
        return hlo.kernels(self.text)

    @property
    def copied_arrays(self):
        return hlo.copied_arrays(self.text)


def _description(card):
    """As XLA's `GpuTargetConfigProto`. What does not depend on the card is about an H100's."""
    major, minor = divmod(int(card.removeprefix("sm_")), 10)
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"{{major: {major} minor: {minor} feature_extension: {extension}}}"
    facts = {
        "cuda_compute_capability": capability,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": CARDS[card] * 2**10,
        "shared_memory_per_core": (CARDS[card] + 1) * 2**10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 80 * 2**30,
        "memory_bandwidth": 3350 * 10**9,
    }
    if jax.__version_info__ >= (0, 12):
        facts |= {"thread_dim_limit_x": 1024, "thread_dim_limit_y": 1024, "thread_dim_limit_z": 64}
    device = " ".join(f"{name}: {value}" for name, value in facts.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card}" gpu_device_info {{{device}}} '
        "dnn_version_info {major: 9 minor: 12}"
    )


def _start():
    os.environ.pop("XLA_FLAGS", None)  # The compiler is to work as it does for a user.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # This loads the plugin.


def _compile(card, count, lower, args):
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=_description(card), topology=f"1x1x{count}"
    ).devices
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered = lower(devices, *args)
    found, compiled = report.read(lowered.compiler_ir()), lowered.compile()
    messages = tuple(str(x.message) for x in caught if x.category is NotFusedWarning)
    return Compiled(
        compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, found, messages
    )


def compile_for(card, lower, *args, count=1):
    """Compiles `lower(devices, *args)` for `count` such cards. Its exceptions are raised here.

    Without the compiler the test is skipped, or fails if JAXFUSED_REQUIRE_COMPILER is set.
    """
    if not any(list(importlib.metadata.distributions(name=name)) for name in _PLUGINS):
        stop = pytest.fail if os.environ.get("JAXFUSED_REQUIRE_COMPILER") else pytest.skip
        stop("needs JAX's CUDA plugin, but no GPU: make setup CUDA=cuda13")
    if card not in _processes:
        context = multiprocessing.get_context("spawn")
        _processes[card] = concurrent.futures.ProcessPoolExecutor(1, context, _start)
        atexit.register(_processes[card].shutdown)
    try:
        return _processes[card].submit(_compile, card, count, lower, args).result()
    except concurrent.futures.BrokenExecutor:
        del _processes[card]
        pytest.fail(f"Compiling for {card} killed the process. Its last words are in stderr.")


def placed(tree, devices):
    """The types of a tree's arrays. Several devices share the first axis of each, as "x"."""
    mesh = Mesh(devices, ("x",))

    def place(x):
        if len(devices) == 1:
            sharding = jax.sharding.make_single_device_sharding(devices[0])
        else:
            sharding = NamedSharding(mesh, PartitionSpec(*["x"][: x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, tree)
