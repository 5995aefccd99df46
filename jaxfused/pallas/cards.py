"""The GPUs of this process."""

from typing import Any

import jax


def gpus() -> list[Any]:
    """This process's NVIDIA GPUs."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def is_hopper() -> bool:
    """Whether there are GPUs, all with the matrix instructions of the symmetric product."""
    return {device.compute_capability for device in gpus()} == {"9.0"}
