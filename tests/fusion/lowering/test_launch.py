"""Leaves that are slices of larger arrays, which XLA hands to a kernel without a copy if it can."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from tests.support import references as ref
from tests.support import sliced
from tests.support.backends import first_step, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw


def all_sliced(tx, params, grads):
    return first_step(tx)(list(params), list(grads))


def gradients_sliced(tx, params, grads):
    return first_step(tx)([params[0] @ params[1], params[2].T], [grads[3], grads[0]])


def a_gradient_inside_a_parameter(tx, params, grads):
    return first_step(tx)([params, grads[0].T], [grads, params[3]])[0]


def a_layer_at_a_time(tx, params, grads):
    return lax.map(lambda pair: first_step(tx)(*pair), (params, grads))


def a_history_of_steps(tx, params, grads):
    def step(carry, grads):
        carry = optax_step(tx)(*carry, grads)
        return carry, carry

    return lax.scan(step, (params[0], tx.init(params[0])), grads)


def written_back(tx, params, grads):
    return params.at[1].set(first_step(tx)(params[2], grads[0])[0])


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("kernels", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("donate", [(), (0,), (0, 1)], ids=str)
@pytest.mark.parametrize(
    "program",
    [
        all_sliced,
        gradients_sliced,
        a_gradient_inside_a_parameter,
        a_layer_at_a_time,
        a_history_of_steps,
        written_back,
    ],
)
def test_results_are_optaxs_and_arguments_stay(kernels, program, donate):
    start = list(ref.draw([(4, 512, 512)] * 2).values())
    expected = jax.jit(lambda *args: program(optax.sgd(0.1, 0.9), *args))(*start)
    args, tx = list(map(jnp.array, start)), jaxfused.sgd(0.1, 0.9, implementation="pallas")
    got = kernels.run(lambda *args: program(tx, *args), *args, donate=donate)
    ref.assert_close(got, expected, 1e-3 if program is gradients_sliced else None)
    ref.assert_same_bits(args[len(donate) :], start[len(donate) :])


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("kernels", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", sliced.CASES)
def test_a_slice_that_no_kernel_could_take_has_xlas_results(kernels, name):
    plain, args = sliced.CASES[name]("xla")
    expected = jax.jit(plain)(*args)
    fn, args = sliced.CASES[name](None)
    launches = 0 if "symmetric" in name else None
    got = kernels.run(fn, *jax.tree.map(jnp.array, args), donate=(0,), launches=launches)
    ref.assert_close(got, expected)


def test_a_barrier_stands_before_each_operand_and_after_each_result():
    x = jax.ShapeDtypeStruct((8, 8), "float32")
    step = jax.jit(first_step(clip_adamw()), donate_argnums=0)
    text = lower_for_cuda(step, x, x).as_text()
    calls = re.findall(r"(%\w+)(?::\d+)? = \S+ @mosaic_gpu_v2\((.*?)\)", text)
    assert len(calls) == 2
    for result, operands in calls:
        for operand in re.findall(r"%\w+", operands):
            assert re.search(rf"{operand}(:\d+)? = stablehlo.optimization_barrier", text)
        users = re.findall(rf"= (\S+) .*{result}\b", text)
        assert set(users) == {"stablehlo.optimization_barrier"}
