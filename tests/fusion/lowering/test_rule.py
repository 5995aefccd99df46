"""What programs hold when they are lowered for CUDA, which needs no GPU."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from jaxfused.bench import trees
from tests.support import references as ref
from tests.support.backends import kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

PARAMS = ref.draw([(5, 7), (300,), (300,), (2, 3, 4)])
ARGS = PARAMS, clip_adamw().init(PARAMS), PARAMS
IN_PLACE = [0, 12]  # A norm launch, then one that overwrites three arrays of each of four leaves.


def aliases(fn, *args, **options):
    return kernel_aliases(lower_for_cuda(jax.jit(fn, **options), *args))


def by_step(tx, **options):
    return lambda params, state, grads: jaxfused.step(tx, grads, state, params, **options)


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_each_dtype_lowers(dtype):
    with jax.enable_x64(dtype == "float64"):
        params, tx = optax.tree.cast(PARAMS, dtype), clip_adamw()
        assert (
            aliases(optax_step(tx), params, tx.init(params), params, donate_argnums=(0, 1))
            == IN_PLACE
        )


def test_hundreds_of_leaves_take_a_few_launches():
    plan = jaxfused.explain(
        clip_adamw(), [jax.ShapeDtypeStruct(s, "float32") for s in trees.lora()]
    )
    assert [(x.leaves, x.in_place) for x in plan.launches] == [(448, 0), (224, 3), (224, 3)]


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_never_hold_a_kernel(platform):
    def lower(implementation):
        traced = jax.jit(optax_step(clip_adamw(implementation))).trace(*ARGS)
        return traced.lower(lowering_platforms=(platform,))

    assert "custom_call" not in lower(None).as_text()
    with pytest.raises(ValueError, match=r"implementation='pallas'.*NVIDIA"):
        lower("pallas")


def test_rocm_takes_xla_and_says_so():
    with pytest.warns(jaxfused.NotFusedWarning, match="NVIDIA"):
        lowered = jax.jit(optax_step(clip_adamw())).trace(*ARGS).lower(lowering_platforms=("rocm",))
    assert "custom_call" not in lowered.as_text()


@pytest.mark.parametrize(
    ("outer", "inner", "kernels"),
    [
        (None, None, 2),
        (None, "xla", 0),
        (None, "pallas", 2),
        ("xla", "pallas", 0),
        ("pallas", "xla", 2),
    ],
)
def test_the_outermost_explicit_choice_wins(outer, inner, kernels):
    assert len(aliases(by_step(clip_adamw(inner), implementation=outer), *ARGS)) == kernels
    assert (
        len(aliases(optax_step(jaxfused.fuse(clip_adamw(inner), implementation=outer)), *ARGS))
        == kernels
    )


def test_an_outer_xla_reaches_into_control_flow_and_an_inner_pallas_is_not_dropped():
    tx = jaxfused.fuse(optax.apply_if_finite(clip_adamw("pallas"), 3), implementation="xla")
    assert aliases(optax_step(tx), PARAMS, tx.init(PARAMS), PARAMS) == []
    with pytest.raises(ValueError, match="implementation='pallas'"):
        jax.jit(by_step(clip_adamw("pallas")))(*ARGS)


def test_forced_kernels_do_not_leave_a_dtype_to_xla_silently():
    params, tx = (
        [jnp.ones(3, "complex64"), jnp.ones(3)],
        jaxfused.adam(0.1, implementation="pallas"),
    )
    with pytest.warns(jaxfused.NotFusedWarning, match="complex64"):
        assert len(aliases(optax_step(tx), params, tx.init(params), params)) == 1
