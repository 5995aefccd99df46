import jax
import pytest


@pytest.fixture
def exact_products():
    """A GPU's default rounds their operands, and so hides small faults."""
    with jax.default_matmul_precision("highest"):
        yield
