"""Set-up that the doctests share with the tests."""

import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from jaxfused.pallas import devices

gc.set_threshold(200_000)  # Tracing makes so many objects that collecting took a tenth of the time.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _device(request):
    """A test marked `gpu` runs on the GPU, and every other on the CPU."""
    on_gpu = request.node.get_closest_marker("gpu")
    if on_gpu and not devices.gpus():
        pytest.skip("needs an NVIDIA GPU")
    with jax.default_device(devices.gpus()[0] if on_gpu else jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, jaxfused=jaxfused)
