"""No kernel reads or fills a slice of a larger buffer, once XLA has compiled the program."""

import jax
import jax.numpy as jnp
import pytest

import jaxfused
from tests.support import hlo, sliced
from tests.support.backends import optax_step
from tests.support.compile_only import compile_for, placed
from tests.support.optimizers import clip_adamw
from tests.support.programs import Program


def lower_case(devices, name):
    fn, args = sliced.CASES[name](None)
    return jax.jit(fn, donate_argnums=0).lower(*placed(args, devices))


@pytest.mark.parametrize("name", sliced.CASES)
def test_no_kernel_is_fused_with_a_slice(name):
    compiled = compile_for("sm_90", lower_case, name)
    assert compiled.kernels and not hlo.kernels_on_slices(compiled.text)
    assert bool(compiled.report.symmetric_products) == ("symmetric" in name)


def lower_program(devices, seed):
    program = Program.draw(seed)
    step = jax.jit(program.function(fused=True), donate_argnums=program.donated)
    return step.lower(*placed(program.arguments(), devices))


@pytest.mark.parametrize("seed", range(20, 30))  # Three of these need the barriers.
def test_nor_is_one_in_a_random_program(seed):
    compiled = compile_for("sm_90", lower_program, seed)
    assert compiled.kernels and not hlo.kernels_on_slices(compiled.text), Program.draw(seed)


def lower_muon(devices):
    tx, params = jaxfused.muon(0.1), [jax.ShapeDtypeStruct((256, 256), "float32")] * 3
    types = placed((params, jax.eval_shape(tx.init, params), params), devices)
    return jax.jit(optax_step(tx), donate_argnums=(0, 1)).lower(*types)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its XLA hands kernels no slices")
def test_muons_update_reads_aligned_matrices_where_they_lie_in_their_batch():
    assert hlo.kernels_on_slices(compile_for("sm_90", lower_muon).text) == 1


def lower_logged_step(devices):
    def step(params, state, grads):
        return *optax_step(clip_adamw())(params, state, grads), jaxfused.global_norm(grads)

    params = [jnp.ones((64, 64)), jnp.ones(300)]
    types = placed((params, clip_adamw().init(params), params), devices)
    return jax.jit(step, donate_argnums=(0, 1)).lower(*types)


def test_the_barriers_cost_no_copy_and_a_logged_norm_no_pass():
    compiled = compile_for("sm_90", lower_logged_step)
    assert (compiled.kernels, compiled.copied_arrays) == (2, 0)
