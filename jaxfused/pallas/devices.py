"""The GPUs of this process, and which cards the kernels can be built for."""

from collections.abc import Sequence

import jax

from jaxfused._types import Device

Capability = tuple[int, int]  # NVIDIA's compute capability: (8, 0) is sm_80, an A100.
AMPERE: Capability = 8, 0
HOPPER: Capability = 9, 0
# Before JAX 0.11, Mosaic GPU starts every kernel with an instruction that came with Hopper.
OLDEST: Capability = AMPERE if jax.__version_info__ >= (0, 11) else HOPPER


def gpus() -> list[Device]:
    """This process's NVIDIA GPUs."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _capability(device: Device) -> Capability:
    major, minor = map(int, device.compute_capability.split("."))
    return major, minor


def is_hopper(devices: Sequence[Device] = ()) -> bool:
    """Whether these GPUs, or else this process's, all have the symmetric product's instructions."""
    return set(map(_capability, devices or gpus())) == {HOPPER}


def has_tf32(devices: Sequence[Device]) -> bool:
    """Whether these GPUs all round the operands of a float32 product to 11 bits by default."""
    return all(_capability(device) >= AMPERE for device in devices)


def _needs_newer_jax(card: str) -> str:
    return (
        f"JAX {jax.__version__} builds kernels only for Hopper cards and later, and {card}. "
        "Install JAX 0.11 or later, which needs Python 3.12"
    )


def too_old(devices: Sequence[Device]) -> str | None:
    """Why no kernel may be compiled for these GPUs. Even to try would abort the process."""
    oldest = min(devices, key=_capability, default=None)
    if oldest is None or _capability(oldest) >= OLDEST:
        return None
    card = f"{oldest.device_kind} is older"
    if _capability(oldest) < AMPERE:
        return f"Mosaic GPU needs an Ampere card or later, and {card}"
    return _needs_newer_jax(card)


def not_portable() -> str | None:
    """Why no kernel may be part of a program for a card that is not known yet."""
    return _needs_newer_jax("an export may be loaded on an older one") if OLDEST > AMPERE else None
