"""jaxfused's transformations inside optax's wrappers, with no `fuse` around them."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import optimizers
from tests.support import references as ref
from tests.support.backends import lower_for_cuda, optax_step
from tests.support.meshes import line
from tests.support.optimizers import matrices

pytestmark = pytest.mark.usefixtures("standard_promotion")

SHAPES = [(1025,), (30, 40)]


def clip_adamw(x, rate=0.1):
    return optax.chain(x.clip_by_global_norm(1.0), x.adamw(rate))


def lookahead(x):
    return optax.lookahead(clip_adamw(x), 2, 0.5)


def named(x):
    return optax.named_chain(("clip", x.clip_by_global_norm(1.0)), ("adamw", x.adamw(0.1)))


def injected(x):
    return optax.inject_hyperparams(lambda rate: clip_adamw(x, rate))(0.1)


# Each makes a transformation from a library.
KEEP_THE_ROUTE = {
    "optax's before": lambda x: optax.chain(optax.clip(0.5), optax.scale(0.5), x.adamw(0.1)),
    "named_chain": named,
    "masked": lambda x: optax.masked(clip_adamw(x), matrices),
    "partition": lambda x: optax.partition({True: x.lamb(0.1), False: x.sgd(0.1, 0.9)}, matrices),
    "inject_hyperparams": injected,
}
MISS_IT = {
    "optax's after": lambda x: optax.chain(clip_adamw(x), optax.ema(0.5), optax.scale(0.5)),
    "MultiSteps": lambda x: optax.MultiSteps(clip_adamw(x), 2),
    "apply_if_finite": lambda x: optax.apply_if_finite(clip_adamw(x), 3),
    "lookahead": lookahead,
}


def problem(make):
    params, gradients = ref.problem(SHAPES, steps=4)
    if make is lookahead:
        params = optax.LookaheadParams.init_synced(params)
    return params, gradients


def updates_in_place(launches):
    return any(x.writes for x in launches) and all(x.in_place == len(x.writes) for x in launches)


@pytest.mark.parametrize("make", KEEP_THE_ROUTE.values(), ids=KEEP_THE_ROUTE)
def test_these_keep_the_kernels(kernels, make):
    got = kernels.train(make(jaxfused), *problem(make))
    ref.assert_close(got, ref.with_optax(make(optax), *problem(make)))
    assert updates_in_place(kernels.launches) and not kernels.not_fused


@pytest.mark.parametrize("make", MISS_IT.values(), ids=MISS_IT)
def test_these_miss_them_and_name_a_cure_that_works(kernels, make):
    tx, (params, gradients) = make(jaxfused), problem(make)
    with pytest.warns(jaxfused.NotFusedWarning, match="`@jaxfused.fuse_fn`") as caught:
        got = ref.with_optax(tx, params, gradients)
    assert len(caught) == 1
    expected = ref.with_optax(make(optax), params, gradients)
    ref.assert_close(got, expected)
    assert any("`@jaxfused.fuse_fn`" in note for note in jaxfused.explain(tx, params).not_fused)
    ref.assert_close(ref.with_optax(jaxfused.fuse(tx), params, gradients), expected)
    cured = jaxfused.explain(jaxfused.fuse(tx), params)
    assert updates_in_place(cured.launches) and not cured.not_fused
    args = params, tx.init(params), gradients[0]
    cured = jaxfused.explain(
        jax.jit(jaxfused.fuse_fn(optax_step(tx)), donate_argnums=(0, 1)), *args
    )
    assert updates_in_place(cured.launches) and not cured.not_fused


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
@pytest.mark.parametrize("implementation, spec", [(None, P()), (None, P("x")), ("xla", P())])
def test_a_cond_on_xla_holds_nothing_that_keeps_xla_from_merging_its_branches(implementation, spec):
    tx = optax.apply_if_finite(optimizers.clip_adamw(implementation), 3)
    params = jax.device_put(jnp.ones((8, 5)), NamedSharding(line(), spec))
    text = lower_for_cuda(jax.jit(optax_step(tx)), params, tx.init(params), params).as_text()
    assert "stablehlo.case" in text
    assert not any(word in text for word in ("mosaic_gpu", "barrier", "all_reduce"))


def test_a_cond_on_a_constant_keeps_the_norms_kernel():
    tx = MISS_IT["MultiSteps"](jaxfused)
    (norm,) = jaxfused.explain(tx, ref.problem(SHAPES)[0]).launches
    assert norm.sums and not norm.writes


def test_extra_arguments_pass_ours_on_the_way_to_optaxs():
    def run(x):
        tx = optax.chain(clip_adamw(x), optax.contrib.reduce_on_plateau(0.5, patience=1))
        params, gradients = ref.problem(SHAPES)
        state, update = tx.init(params), jax.jit(tx.update)
        for grads in gradients:
            updates, state = update(grads, state, params, value=jnp.float32(1))
        return updates, state

    got = run(jaxfused)
    ref.assert_close(got, run(optax))
    assert optax.tree.get(got[1], "scale") < 1


@pytest.mark.parametrize("wrap", [lambda tx: tx, jaxfused.fuse], ids=["plain", "fused"])
def test_the_state_is_read_and_changed_with_optaxs_tree_functions(kernels, wrap):
    params, gradients = ref.problem(SHAPES, steps=2)

    def run(tx, compile):
        step = compile(optax_step(tx), params, tx.init(params), params)
        new, state = step(params, tx.init(params), gradients[0])
        moment = optax.tree.get(state, "mu")
        state = optax.tree.set(state, rate=jnp.float32(0.5))
        state = optax.tree.map_params(tx, lambda x: 2 * x, state)
        return moment, step(new, state, gradients[1])

    got = run(wrap(injected(jaxfused)), kernels.compile)
    ref.assert_close(got, run(injected(optax), lambda step, *_: jax.jit(step)))
    assert optax.tree.get(got[1][1], "rate") == 0.5
