"""Random programs around a step give plain JAX's results.

JAXFUSED_SEEDS=1000:4000 runs those seeds in place of the first few.
"""

import os

import jax
import pytest

from jaxfused.fusion import report
from tests.support import hlo
from tests.support import references as ref
from tests.support.programs import Program

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:Some donated buffers were not usable"),
]
SEEDS = range(*map(int, os.environ.get("JAXFUSED_SEEDS", "0:40").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_has_plain_jaxs_results_and_spares_its_arguments(kernels, seed):
    program = Program.draw(seed)
    print(program)  # For the report of a failure.
    start = program.arguments()
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(program.function(fused=False))(*start))
    args = jax.tree.map(jax.numpy.array, start)
    lowered = jax.jit(program.function(fused=True), donate_argnums=program.donated).lower(*args)
    assert any(launch.writes for launch in report.read(lowered.compiler_ir()).launches)
    compiled = lowered.compile()
    assert bool(hlo.kernels(compiled.as_text())) == (kernels.name == "gpu")
    ref.assert_close(compiled(*args), expected, program.tolerance)
    for number in set(range(len(args))) - set(program.donated):
        ref.assert_same_bits(args[number], start[number])
