"""The choice between the kernels and plain XLA, seen in the lowered program."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from jaxfused.bench import trees
from tests.support import references as ref
from tests.support.backends import by_step, kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

PARAMS = ref.draw([(5, 7), (300,), (300,), (2, 3, 4)])
ARGS = PARAMS, clip_adamw().init(PARAMS), PARAMS
IN_PLACE = [0, 12]  # A norm launch, then one that overwrites three arrays of each of four leaves.


def aliases(fn, *args, **options):
    return kernel_aliases(lower_for_cuda(jax.jit(fn, **options), *args))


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
