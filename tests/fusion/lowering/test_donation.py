"""Which buffers a step may overwrite: what `find` says, and what the CUDA program aliases."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfused
from jaxfused.fusion.lowering import donation
from tests.support import references as ref
from tests.support.backends import by_step, kernel_aliases, lower_for_cuda, optax_step
from tests.support.marks import around_the_mark, mark
from tests.support.optimizers import clip_adamw
from tests.support.planning import array

PARAMS = ref.draw([(5, 7), (300,), (300,), (2, 3, 4)])
ARGS = PARAMS, clip_adamw().init(PARAMS), PARAMS
IN_PLACE = [0, 12]  # A norm launch, then one that overwrites three arrays of each of four leaves.


def reshaped(x, y):
    return [z.ravel() for z in mark(x.reshape(2, 4), y.reshape(2, 4))]


def read_again(x, y):
    new_x, new_y = mark(x, y)
    return new_x, new_y + x


def in_a_branch(x, y):
    return lax.cond(x[0] > 0, mark, lambda *xs: list(xs), x, y)


def in_a_loop(x, y):
    return lax.scan(lambda x, _: (mark(x, y)[0], None), x, length=3)[0]


@pytest.mark.parametrize(
    ("fn", "donate", "dead", "pairs"),
    [
        (mark, (), set(), {}),
        (mark, 0, {0}, {0: 0}),
        (lambda x, y: mark(x, y)[::-1], (0, 1), {0, 1}, {1: 0, 0: 1}),
        (lambda x, y: mark(x, lax.sin(y)), (), {1}, {}),
        (read_again, (0, 1), {1}, {}),
        (reshaped, (0, 1), {0, 1}, {0: 0, 1: 1}),
        (lambda x, y: jax.jit(lambda y, x: mark(x, y))(y, x), 0, {0}, {0: 0}),
        (in_a_branch, 0, {0}, {0: 0}),
        (in_a_loop, (), {0}, {0: 0}),
    ],
    ids=["none", "one", "swapped", "a temporary", "read again", "views", "jit", "cond", "scan"],
)
def test_the_dead_operands_and_the_buffers_of_the_results_are_found(fn, donate, dead, pairs):
    program = jax.jit(lambda x, y: fn(x, y), donate_argnums=donate)
    found = donation.find(around_the_mark(program, array(8), array(8)))
    assert (found.donated, found.aliases) == (dead, pairs)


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
