"""Which buffers a step may overwrite, seen in the program that is lowered for CUDA."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfused
from tests.support import references as ref
from tests.support.backends import by_step, kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

PARAMS = ref.draw([(5, 7), (300,), (300,), (2, 3, 4)])
ARGS = PARAMS, clip_adamw().init(PARAMS), PARAMS
IN_PLACE = [0, 12]  # A norm launch, then one that overwrites three arrays of each of four leaves.


def aliases(fn, *args, **options):
    return kernel_aliases(lower_for_cuda(jax.jit(fn, **options), *args))


ROUTES = {
    "unchanged": lambda: optax_step(clip_adamw()),
    "fuse": lambda: optax_step(jaxfused.fuse(ref.optax_clip_adamw())),
    "step": lambda: by_step(clip_adamw()),
    "fuse_fn": lambda: jaxfused.fuse_fn(optax_step(ref.optax_clip_adamw())),
    "inner jit": lambda: jax.jit(optax_step(clip_adamw())),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("donate", "in_place"), [((0, 1), 12), (1, 8), (0, 4), ((), 0)])
def test_exactly_what_is_donated_is_written_in_place(standard_promotion, route, donate, in_place):
    step = ROUTES[route]()

    def ordered(params, state, grads):  # JAX pairs donated buffers with the first results that fit.
        new = step(params, state, grads)
        return new[::-1] if donate == 1 else new

    assert aliases(ordered, *ARGS, donate_argnums=donate) == [0, in_place]


@pytest.mark.parametrize(("swap", "operands"), [(False, ["0", "1"]), (True, ["1", "0"])])
def test_results_go_to_the_buffers_that_jax_paired_them_with(swap, operands):
    def fn(x, y):
        results = jaxfused.fuse_fn(lambda x, y: (x + y, x - y))(x, y)
        return results[::-1] if swap else results

    text = lower_for_cuda(jax.jit(fn, donate_argnums=(0, 1)), jnp.ones(9), jnp.ones(9)).as_text()
    # The kernel's first result is x + y, and its operands are x and y.
    overwritten = re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d)", text)
    assert sorted(overwritten) == list(zip("01", operands, strict=True))


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_a_loops_carry_is_in_place_either_way(donate):
    def loop(params, state, grads):
        return lax.fori_loop(
            0, 5, lambda _, c: optax_step(clip_adamw())(*c, grads), (params, state)
        )

    assert aliases(loop, *ARGS, donate_argnums=donate) == IN_PLACE


def test_a_step_inside_a_cond_is_in_place():
    def step(params, state, grads, go):
        return lax.cond(go, optax_step(clip_adamw()), lambda p, s, _: (p, s), params, state, grads)

    assert aliases(step, *ARGS, True, donate_argnums=(0, 1)) == IN_PLACE


def test_parameters_that_are_read_again_are_not_overwritten():
    def step(params, state, grads):
        return *optax_step(clip_adamw())(params, state, grads), params

    assert aliases(step, *ARGS, donate_argnums=(0, 1)) == [0, 8]
