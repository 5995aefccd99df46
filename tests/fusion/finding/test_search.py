"""`fuse_fn` around whole train steps: the optimizer takes the kernels, and the model does not."""

import collections
import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.internals import jaxprs
from tests.support import meshes, steps
from tests.support import references as ref
from tests.support.backends import lower_for_cuda
from tests.support.steps import PARAMETERS, adamw, batch, loss, start, train

pytestmark = pytest.mark.usefixtures("standard_promotion")


def written_in_place(launches):
    return sum(x.elements for x in launches if x.in_place == len(x.writes) > 0)


@pytest.mark.parametrize("name", steps.SHAPES)
def test_each_shape_of_step_is_updated_in_place_with_optaxs_numbers(kernels, name):
    (step, ours, launches, passes, models), theirs = (steps.SHAPES[name]() for _ in range(2))
    step = kernels.compile(jaxfused.fuse_fn(step), ours, batch(), launches=launches, donate=0)
    assert sum(x.elements for x in kernels.launches) == passes * models * PARAMETERS
    assert written_in_place(kernels.launches) == models * PARAMETERS
    assert not kernels.not_fused
    reference, theirs = jax.jit(theirs.step), theirs.carry
    for x in map(batch, range(4)):
        (ours, logged), (theirs, expected) = step(ours, x), reference(theirs, x)
        ref.assert_close((ours, logged), (theirs, expected), 1e-3)


def test_the_steps_that_skip_spikes_take_both_branches():
    step, carry, *_ = steps.spikes_skipped()
    counts = [int(step(carry, batch(i))[0][1][1][0].count) for i in range(4)]
    assert set(counts) == {0, 1}


@pytest.mark.parametrize("name", ["apply_if_finite", "dynamic_scale"])
def test_a_bad_batch_is_skipped(kernels, name):
    step, carry, *_ = steps.SHAPES[name]()
    bad = batch() * np.float32("inf")
    got, _ = kernels.run(jaxfused.fuse_fn(step), carry, bad)
    ref.assert_same_bits(got, jax.jit(step)(carry, bad)[0])
    ref.assert_same_bits((got[1] if name == "dynamic_scale" else got)[0], steps.model())


@pytest.mark.parametrize(
    "make",
    [
        lambda x: optax.chain(x.clip_by_global_norm(0.5), x.adamw(0.01, eps=1e-4), optax.scale(2)),
        lambda x: optax.MultiSteps(x.lamb(0.01, eps=1e-4), 1),
        lambda x: getattr(x, "contrib", x).muon(0.01, eps=1e-4),
        lambda x: optax.apply_if_finite(getattr(x, "contrib", x).muon(0.01, eps=1e-4), 3),
    ],
    ids=["later link", "MultiSteps", "muon", "muon in a cond"],
)
@pytest.mark.parametrize("library", [optax, jaxfused], ids=["optax", "jaxfused"])
def test_explain_counts_each_parameter_once_whoever_made_the_optimizer(kernels, make, library):
    step, carry = functools.partial(train, make(library)), start(make(library))
    plan = jaxfused.explain(jax.jit(jaxfused.fuse_fn(step)), carry, batch())
    assert (plan.on_kernels, plan.updated) == (PARAMETERS, PARAMETERS)
    expected = jax.jit(functools.partial(train, make(optax)))(start(make(optax)), batch())
    got = kernels.run(jaxfused.fuse_fn(step), carry, batch())
    ref.assert_close(got[0][0], expected[0][0], 1e-3)


@jax.custom_vjp
def clipped_backward(x):
    return x


clipped_backward.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))


def convolutional_loss(params, x):
    @jax.checkpoint
    @jax.named_scope("block")
    def block(x, layer):
        kernel = layer["w"].reshape(1, steps.WIDTH, steps.WIDTH)
        x = lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        return clipped_backward(jax.nn.relu(x + layer["b"][None, None]))

    return jnp.mean(functools.reduce(jax.jit(block), params, x[None]) ** 2)


def test_the_model_is_lowered_as_without_it():
    def operations(wrap):
        def step(carry, x):
            target = jax.named_scope("target")(convolutional_loss)(carry[0], -x)
            return train(adamw(), carry, x, lambda p, x: (convolutional_loss(p, x) - target) ** 2)

        lowered = lower_for_cuda(jax.jit(wrap(step)), start(adamw()), batch())
        text = lowered.as_text("hlo", debug_info=True)
        names = re.findall(r' ([\w-]+)\(.*op_name="([^"]*(?:block|target|jvp)[^"]*)"', text)
        return collections.Counter(names), text.count("opt-barrier("), "mosaic_gpu" in text

    (ours, barriers, is_fused), (theirs, remats, _) = map(
        operations, (jaxfused.fuse_fn, lambda f: f)
    )
    assert is_fused and ours == theirs and barriers > remats > 0
    assert "convolution" in dict(ours.keys())


def narrow_loss(params, x):
    return loss(optax.tree.cast(params, "bfloat16"), x.astype("bfloat16")).astype("float32")


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, jax.checkpoint, lambda f: jax.jit(jax.checkpoint(jax.jit(f)))],
    ids=["plain", "jit", "remat", "nested"],
)
@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["", "in a jit"])
def test_gradients_are_read_before_their_cast(kernels, wrap, around):
    def step(carry, x):
        return steps.update(adamw(), carry, around(jax.grad(wrap(narrow_loss)))(carry[0], x))

    expected = jax.jit(step)(start(adamw()), batch())
    got = kernels.run(jaxfused.fuse_fn(step), start(adamw()), batch(), launches=2, donate=0)
    assert sum(x.bytes_moved for x in kernels.launches) == 28 * PARAMETERS
    ref.assert_close(got, expected, ref.TOLERANCE["bfloat16"])


def test_a_cast_that_is_logged_too_stays_where_it_is(kernels):
    def step(carry, x):
        grads = jax.grad(jax.jit(narrow_loss))(carry[0], x)
        return steps.update(adamw(), carry, grads), grads[0]["w"], jnp.sort(grads[1]["w"])

    expected = jax.jit(step)(start(adamw()), batch())
    got = kernels.run(jaxfused.fuse_fn(step), start(adamw()), batch(), donate=0)
    ref.assert_close(got, expected, ref.TOLERANCE["bfloat16"])


@pytest.mark.parametrize("name", ["adan", "optimistic_gradient_descent"])
def test_a_gradient_that_the_state_keeps_is_stored_by_the_kernel(kernels, name):
    tx = getattr(optax, name)(0.01)
    step, carry = functools.partial(train, tx), start(tx)
    carry, _ = jax.jit(step)(carry, batch())
    expected = jax.jit(step)(carry, batch(1))
    got = kernels.run(jaxfused.fuse_fn(step), carry, batch(1), launches=1, donate=0)
    ref.assert_close(got, expected, 1e-3)
    assert kernels.launches[0].in_place == {"adan": 5}.get(name, 2)


def test_a_loop_may_remake_16_bit_parameters_from_master_weights(kernels):
    def body(carry, x):
        grads = jax.grad(narrow_loss)(carry[0], x)
        master, state = steps.update(adamw(), carry[1], optax.tree.cast(grads, "float32"))
        return (optax.tree.cast(master, "bfloat16"), (master, state)), None

    def run(carry, x):
        return lax.scan(body, carry, x.reshape(2, -1, steps.WIDTH))

    carry = optax.tree.cast(steps.model(), "bfloat16"), start(adamw())
    expected = jax.jit(run)(carry, batch())
    got = kernels.run(jaxfused.fuse_fn(run), carry, batch(), launches=2)
    ref.assert_close(got[0][1][0], expected[0][1][0], ref.TOLERANCE["bfloat16"])


def test_a_cond_that_stays_needs_the_line_in_place_of_fuse(kernels):
    def make(library):
        return optax.conditionally_transform(library.adam(0.01), lambda count: count % 2 == 0)

    args = start(make(optax)), batch()
    expected = jax.jit(functools.partial(train, make(optax)))(*args)
    with pytest.warns(jaxfused.NotFusedWarning, match="leave a `cond`.* in place of `fuse`"):
        kernels.compile(functools.partial(train, jaxfused.fuse(make(jaxfused))), *args, launches=0)
    cured = jaxfused.fuse_fn(functools.partial(train, make(jaxfused)))
    ref.assert_close(kernels.run(cured, *args, donate=0), expected, 1e-3)
    assert max(x.in_place for x in kernels.launches) == 3 and not kernels.not_fused


def test_no_tracer_is_kept(emulated):
    def step(carry, x):
        return jaxfused.fuse_fn(lambda carry: steps.in_a_scan().step(carry, x))(carry)

    with jax.check_tracer_leaks():
        assert emulated.compile(step, start(adamw()), batch(), launches=2)


def test_a_flat_optimizer_is_a_miss(emulated):
    step, carry = functools.partial(train, optax.flatten(adamw())), start(optax.flatten(adamw()))
    with pytest.warns(jaxfused.NotFusedWarning, match="only 0 of 3,280 .* `split`"):
        emulated.compile(jaxfused.fuse_fn(step), carry, batch())


def test_a_numpy_scalar_may_be_a_static_argument(emulated):
    def step(carry, x, rows):
        return train(adamw(), carry, x[:rows])

    args = start(adamw()), batch(), np.int64(5)
    ref.assert_close(jax.jit(jaxfused.fuse_fn(step), static_argnums=2)(*args), step(*args), 1e-3)


def test_explain_takes_a_step_with_callbacks_on_any_machine():
    def step(carry, x):
        x = jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        jax.experimental.io_callback(print, None, x, ordered=True)
        return steps.printed().step(carry, x)

    plan = jaxfused.explain(jax.jit(jaxfused.fuse_fn(step)), start(adamw()), batch())
    assert (plan.on_kernels, plan.updated, plan.not_fused) == (PARAMETERS, PARAMETERS, ())


def test_ordered_effects_keep_their_order(kernels):
    seen = []

    def log(name, x):
        jax.debug.callback(lambda x: seen.append((name, x)), x, ordered=True)

    def step(carry, x):
        carry, value = train(adamw(), carry, x)
        log("norm", optax.tree.norm(carry[0]))
        log("loss", value)
        return carry

    jax.jit(step)(start(adamw()), batch())
    kernels.run(jaxfused.fuse_fn(step), start(adamw()), batch(), launches=2)
    jax.effects_barrier()
    assert [name for name, _ in seen] == ["norm", "loss"] * 2
    ref.assert_close([x for _, x in seen[2:]], [x for _, x in seen[:2]])


def test_a_callback_in_the_middle_of_the_optimizer_is_right(kernels):
    def step(carry, x):
        grads = jax.grad(loss)(carry[0], x)
        like = jax.ShapeDtypeStruct((), "float32")
        rate = jax.experimental.io_callback(lambda x: x / 9, like, optax.tree.norm(grads))
        return steps.update(optax.sgd(rate, 0.9), carry, grads)

    carry = start(optax.sgd(0.1, 0.9))
    ref.assert_close(kernels.run(jaxfused.fuse_fn(step), carry, batch()), step(carry, batch()))


def test_gradients_that_are_given_or_worked_out_by_hand(kernels):
    def given(carry, grads):
        return lax.scan(lambda c, g: (steps.update(adamw(), c, g), None), carry, grads)

    def by_hand(carry, x):
        return steps.update(adamw(), carry, [x.T @ (jnp.tanh(x @ carry[0][0]) - x)])

    grads = jax.tree.map(lambda *xs: jnp.stack(xs), *map(steps.model, (1, 2)))
    matrix = [steps.model()[0]["w"]]
    for step, params, data in (given, steps.model(), grads), (by_hand, matrix, batch()[:7]):
        carry, size = start(adamw(), params), optax.tree.size(params)
        expected = jax.jit(step)(carry, data)
        ref.assert_close(kernels.run(jaxfused.fuse_fn(step), carry, data, donate=0), expected)
        assert [x.elements for x in kernels.launches] == [size, size]


def test_transformations_around_it(emulated):
    step, fused = steps.plain().step, jaxfused.fuse_fn(steps.plain().step)
    carries = jax.tree.map(lambda x: jnp.stack([x, x]), start(adamw()))
    batches = np.stack([batch(0), batch(1)])
    got = emulated.run(jax.vmap(fused), carries, batches, launches=2)
    ref.assert_close(got, jax.jit(jax.vmap(step))(carries, batches), 1e-3)

    def outer_loss(step, x):
        return loss(step(start(adamw()), x)[0][0], batch(1))

    with pytest.warns(jaxfused.NotFusedWarning, match="no rule for differentiation"):
        got = jax.jit(jax.grad(functools.partial(outer_loss, fused)))(batch())
    ref.assert_close(got, jax.jit(jax.grad(functools.partial(outer_loss, step)))(batch()), 1e-3)


def test_a_learned_inner_step_is_part_of_the_model(emulated):
    def adapted_loss(params, x):
        return loss(train(optax.sgd(0.1), start(optax.sgd(0.1), params), x)[0][0], -x)

    step = functools.partial(train, adamw(), loss=adapted_loss)
    got = emulated.run(jaxfused.fuse_fn(step), start(adamw()), batch(), launches=2)
    ref.assert_close(got, jax.jit(step)(start(adamw()), batch()), 1e-3)


@pytest.mark.parametrize("name", ["gradient_of_a_jit", "in_a_jit", "printed"])
def test_outside_jit_a_second_call_compiles_nothing(emulated, caplog, name):
    step, carry, *_ = steps.SHAPES[name]()
    if name == "gradient_of_a_jit":
        step = functools.partial(train, adamw(), loss=jax.jit(narrow_loss))
    fused = jaxfused.fuse_fn(jax.jit(step) if name == "printed" else step)
    ref.assert_close(fused(carry, batch()), step(carry, batch()), ref.TOLERANCE["bfloat16"])
    with jax.log_compiles():
        fused(carry, batch())
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("fn", [loss, jax.value_and_grad(loss)], ids=["loss", "gradient"])
def test_a_function_without_an_optimizer_gets_no_kernel_and_one_warning(emulated, fn):
    with pytest.warns(jaxfused.NotFusedWarning, match="finds no optimizer") as caught:
        got = emulated.run(jaxfused.fuse_fn(fn), steps.model(), batch(), launches=0)
    assert len(caught) == 1
    ref.assert_close(got, fn(steps.model(), batch()))


def test_the_implementation_holds_for_every_optimizer_in_the_step(emulated):
    step, carry, *_ = steps.two_optimizers()
    emulated.compile(jaxfused.fuse_fn(step, implementation="xla"), carry, batch(), launches=0)
    with pytest.raises(
        ValueError, match="cannot be honoured, because `fuse_fn` finds no optimizer"
    ):
        emulated.compile(
            jaxfused.fuse_fn(jax.grad(loss), implementation="pallas"), carry[0][0], batch()
        )


def on_a_mesh(mode):
    """A step on eight devices, its carry and its batch."""
    carry, x = start(adamw()), batch()
    mesh = meshes.line(kind=AxisType.Explicit if mode == "explicit" else AxisType.Auto)

    def averaged(carry, x):
        grads = jax.grad(lambda params: lax.pmean(loss(params, x), "x"))(carry[0])
        return steps.update(adamw(), carry, lax.pmean(grads, "x"))

    if mode == "pmap":
        carry = jax.tree.map(lambda x: np.stack([x] * 8), carry)
        args = jax.device_put((carry, x.reshape(8, -1, steps.WIDTH)), NamedSharding(mesh, P("x")))
        return jax.pmap(averaged, "x", devices=jax.devices("cpu")), *args
    specs = jax.tree.map(lambda x: P("x") if x.ndim and mode == "fsdp" else P(), carry)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (specs, P("x")))
    args = jax.device_put((carry, x), shardings)
    if mode == "shard_map":
        return jax.shard_map(averaged, mesh=mesh, in_specs=(P(), P("x")), out_specs=P()), *args

    def step(carry, x):
        grads = jax.grad(loss)(carry[0], x)
        if mode == "explicit":
            return steps.update(adamw(), carry, grads)
        grads = lax.with_sharding_constraint(grads, shardings[0][0])
        return lax.with_sharding_constraint(steps.update(adamw(), carry, grads), shardings[0])

    return step, *args


@pytest.mark.parametrize("mode", ["fsdp", "explicit", "shard_map", "pmap"])
def test_on_a_mesh_it_has_optaxs_numbers_and_shardings(emulated, mode):
    step, carry, x = on_a_mesh(mode)
    expected = jax.jit(step)(carry, x)
    got = emulated.run(jaxfused.fuse_fn(step), carry, x, launches=2, donate=0)
    assert written_in_place(emulated.launches) == PARAMETERS // (8 if mode == "fsdp" else 1)
    assert not emulated.not_fused
    ref.assert_close(got, expected, 1e-3)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda carry, x: lax.scan(f, carry, jnp.stack([x, -x])),
    "cond": lambda f: lambda carry, x: lax.cond(x[0, 0] > 0, f, lambda c, x: f(c, 2 * x), carry, x),
    "twice": lambda f: lambda carry, x: f(f(carry, x)[0], x),
    "fuse_fn": jaxfused.fuse_fn,
}


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    st.sampled_from(
        ["plain", "multi_steps", "average_and_target", "applied_outside_its_jit", "apply_if_finite"]
    ),
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=3),
)
def test_any_nesting_is_a_valid_program_with_the_same_results(emulated, name, nesting):
    plain, carry, *_ = steps.SHAPES[name]()
    step = plain
    for wrapper in nesting:
        step, plain = (
            WRAPPERS[wrapper](step),
            plain if wrapper == "fuse_fn" else WRAPPERS[wrapper](plain),
        )
    fused = jaxfused.fuse_fn(step)
    jaxpr = jax.make_jaxpr(fused)(carry, batch())
    jax.extend.core.check_jaxpr(jaxpr.jaxpr)
    inside = [x.params["jaxpr"] for x in jaxprs.equations(jaxpr) if x.primitive.name == "jaxfused"]
    assert not any(x.primitive.name == "tanh" for own in inside for x in jaxprs.equations(own))
    ref.assert_close(emulated.run(fused, carry, batch()), jax.jit(plain)(carry, batch()), 1e-3)
