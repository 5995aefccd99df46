import contextlib

import hypothesis
import jax
import pytest

from jaxfused.fusion.route import emulate_kernels
from jaxfused.pallas import devices, symmetric
from tests.support.backends import Backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_KERNELS = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


def _enter(name):
    with emulate_kernels() if name == "emulated" else contextlib.nullcontext():
        yield Backend(name)


@pytest.fixture(params=["xla", *_KERNELS, pytest.param("gpu-xla", marks=pytest.mark.gpu)])
def backend(request):
    """Plain XLA, the planner with its `jnp` executor, and the planner with the real kernels."""
    yield from _enter(request.param)


@pytest.fixture(params=_KERNELS)
def kernels(request):
    """The backends that run a plan."""
    yield from _enter(request.param)


@pytest.fixture
def emulated():
    """The route that a GPU would choose, with its warnings, on the CPU."""
    yield from _enter("emulated")


@pytest.fixture
def standard_promotion():
    """Some of optax's schedules and transformations need it, and so do Flax and Equinox."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def few_tiles(request, monkeypatch):
    """Lets small symmetric products take their kernel."""
    if request.node.get_closest_marker("gpu") and not devices.is_hopper():
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(symmetric, "_FEWEST_TILES", 1)
