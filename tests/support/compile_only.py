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
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client
from jaxlib.mlir import ir

from jaxfused import NotFusedWarning
from jaxfused.fusion import report
from tests.support import hlo

CARDS = "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"
# What a block may ask for, on the cards where that is not 99 kB.
_SHARED_KB = {"sm_75": 64, "sm_80": 163, "sm_90": 227, "sm_100": 227}
_PLUGINS = "jax-cuda12-plugin", "jax-cuda13-plugin"
_MISSING = "needs JAX's CUDA plugin, but no GPU: make setup CUDA=cuda13"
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
    shared_kb = _SHARED_KB.get(card, 99)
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
        "shared_memory_per_block_optin": shared_kb * 2**10,
        "shared_memory_per_core": (shared_kb + 1) * 2**10,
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


def _devices(card, count):
    return topologies.get_topology_desc(
        platform="cuda", target_config=_description(card), topology=f"1x1x{count}"
    ).devices


def _compile(card, count, lower, args):
    devices = _devices(card, count)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered = lower(devices, *args)
    found, compiled = report.read(lowered.compiler_ir()), lowered.compile()
    messages = tuple(str(x.message) for x in caught if x.category is NotFusedWarning)
    return Compiled(
        compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, found, messages
    )


def _compile_text(card, text):
    devices, options = _devices(card, 1), get_compile_options(num_replicas=1, num_partitions=1)
    module = ir.Module.parse(text, mlir.make_ir_context())
    compiled = devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)
    return compiled.hlo_modules()[0].to_string()


def is_available():
    """Whether there is a compiler. If JAXFUSED_REQUIRE_COMPILER is set, there must be one."""
    found = any(list(importlib.metadata.distributions(name=name)) for name in _PLUGINS)
    if not found and os.environ.get("JAXFUSED_REQUIRE_COMPILER"):
        pytest.fail(_MISSING)
    return found


def _in_process(card, fn, *args):
    if not is_available():
        pytest.skip(_MISSING)
    if card not in _processes:
        for other in set(_processes) - {"sm_90"}:  # Most tests use that one. Each takes a gigabyte.
            _processes.pop(other).shutdown()
        context = multiprocessing.get_context("spawn")
        _processes[card] = concurrent.futures.ProcessPoolExecutor(1, context, _start)
        atexit.register(_processes[card].shutdown)
    try:
        return _processes[card].submit(fn, card, *args).result()
    except concurrent.futures.BrokenExecutor:
        del _processes[card]
        pytest.fail(f"Compiling for {card} killed the process. Its last words are in stderr.")


def compile_for(card, lower, *args, count=1):
    """Compiles `lower(devices, *args)` for `count` such cards. Its exceptions are raised here."""
    return _in_process(card, _compile, count, lower, args)


def compile_lowered(card, lowered):
    """The HLO of a program that this process has lowered for CUDA and one device."""
    return _in_process(card, _compile_text, lowered.as_text())


def placed(tree, devices):
    """The types of a tree's arrays. Several devices share a first axis that they divide, as "x"."""
    mesh = Mesh(devices, ("x",))

    def place(x):
        if len(devices) == 1:
            sharding = jax.sharding.make_single_device_sharding(devices[0])
        else:
            divides = x.ndim and x.shape[0] % len(devices) == 0
            sharding = NamedSharding(mesh, PartitionSpec("x") if divides else PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, tree)
