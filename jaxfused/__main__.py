"""Prints versions and devices, and whether the kernels run here or why not."""

import argparse
import collections
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator, Sequence

import jax

import jaxfused
from jaxfused.pallas import devices, probe

_PACKAGES = "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "optax"


def _versions() -> dict[str, str]:
    found = {"jaxfused": jaxfused.__version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def _why_no_gpu(versions: dict[str, str]) -> str:
    platforms = jax.config.values["jax_platforms"]
    if platforms and {"cuda", "gpu"}.isdisjoint(platforms.split(",")):
        return f"JAX_PLATFORMS is {platforms!r}, which leaves out NVIDIA GPUs"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides all GPUs"
    if not shutil.which("nvidia-smi"):
        return "JAX sees no NVIDIA GPU, and no driver was found (no `nvidia-smi`)"
    if not any(name.endswith("-plugin") for name in versions):
        return "this JAX has no CUDA support. Install `jax[cuda13]`, or `jax[cuda12]`"
    return "JAX sees no NVIDIA GPU. With JAX_PLATFORMS=cuda it says why"


def _lines() -> Iterator[str]:
    versions = _versions()
    yield ", ".join(f"{name} {version}" for name, version in versions.items())
    try:
        kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it finds no back end at all.
        reason = str(error).rstrip(".") or _why_no_gpu(versions)
        yield f"The kernels do not run here, since JAX cannot start: {reason}."
        return
    yield "Devices: " + ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if failure := probe.failure() if devices.gpus() else _why_no_gpu(versions):
        yield f"The kernels do not run here: {failure}."
        yield "Steps run on plain XLA, with the same results and at about optax's speed."
        return
    yield "The kernels run here: a probe launch gave the right answer."
    failure = probe.product_failure() if devices.is_hopper() else "they need an H100 or H200"
    if failure:
        yield f"Muon's products stay on plain XLA: {failure}."
    else:
        yield "Muon's kernel for products in 16 bits runs too."


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(prog="python -m jaxfused", description=__doc__).parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The card may be in use.
    for line in _lines():
        print(line, flush=True)


if __name__ == "__main__":
    main()
