"""`in_backward=True` gives the numbers of the step as it was written, and stacks no gradient."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.fusion.backward import program, stacks
from jaxfused.fusion.backward.flatten import Flattener
from jaxfused.fusion.backward.flow import Flow
from tests.support import layered, meshes
from tests.support import references as ref
from tests.support.layered import HIDDEN, LAYERS, TOKENS, WIDTH, in_backward, scanned, train_step

pytestmark = pytest.mark.usefixtures("standard_promotion")

LAYER = WIDTH * HIDDEN
PARAMS = layered.parameters()
MATRICES = {
    "embedding": None,
    "layers": dict.fromkeys(("up", "down"), optax.contrib.MuonDimensionNumbers(1, 2))
    | {"gain": None},
}


def adam(lib=optax):
    return lib.adamw(0.01, eps=1e-3)


def clipped(lib=optax):
    return optax.chain(lib.clip_by_global_norm(0.1), adam(lib))


def check(step, args, passes, expected=None, tolerance=2e-5, run=None):
    found = layered.backward_scans(in_backward(step), *args)
    assert len(found) == passes
    assert max(found) <= LAYER
    got = layered.train(run or jax.jit(in_backward(step)), *args)
    ref.assert_close(got, layered.train(jax.jit(expected or step), *args), tolerance)


# Each with its number of backward passes.
OPTIMIZERS = {
    "sgd": (lambda: optax.sgd(0.1), 1),
    "adamw": (adam, 1),
    "adan": (lambda: optax.adan(0.01, eps=1e-3), 1),
    "clip": (clipped, 2),
    "lamb": (lambda: optax.lamb(0.01, eps=1e-3), 3),  # Its norm takes two sums in turn.
    "adafactor": (lambda: optax.adafactor(0.01, min_dim_size_to_factor=8), 2),
    "apply_if_finite": (lambda: optax.apply_if_finite(adam(), 3), 2),
    "frozen": (
        lambda: optax.selective_transform(
            adam(),
            freeze_mask={"embedding": True, "layers": {"up": True, "down": False, "gain": False}},
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optaxs_optimizers_give_their_numbers(backend, name):
    make, passes = OPTIMIZERS[name]
    step, args = train_step(tx := make()), (PARAMS, tx.init(PARAMS), TOKENS)
    how = "xla" if backend.name.endswith("xla") else None
    run = backend.compile(in_backward(step, implementation=how), *args)
    check(step, args, passes, run=run)


def test_optaxs_muon():
    tx = optax.contrib.muon(0.01, eps=1e-3, muon_weight_dimension_numbers=MATRICES)
    check(train_step(tx), (PARAMS, tx.init(PARAMS), TOKENS), 1, tolerance=2e-4)


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (adam, 1),
        (clipped, 2),
        (
            lambda lib: getattr(lib, "contrib", lib).muon(
                0.01, eps=1e-3, muon_weight_dimension_numbers=MATRICES
            ),
            1,
        ),
    ],
    ids=["adamw", "clip", "muon"],
)
def test_our_optimizers_give_optaxs_numbers(kernels, make, passes):
    step, args = train_step(make(jaxfused)), (PARAMS, make(optax).init(PARAMS), TOKENS)
    run = kernels.compile(in_backward(step), *args)
    check(step, args, passes, train_step(make(optax)), 3e-3 if kernels.name == "gpu" else 2e-4, run)


def test_the_guard_skips_a_step_for_a_bad_gradient_in_one_layer():
    def body(x, layers):
        return scanned(x, layers, lambda x, w: layered.layer(x, w) + jnp.sqrt(w["gain"] ** 2))

    params = PARAMS | {
        "layers": PARAMS["layers"] | {"gain": PARAMS["layers"]["gain"].at[0, 0].set(0)}
    }
    step = train_step(tx := jaxfused.skip_nonfinite(adam(jaxfused)), body)
    check(step, (PARAMS, tx.init(PARAMS), TOKENS), 2)
    ref.assert_same_bits(jax.jit(in_backward(step))(params, tx.init(params), TOKENS)[0], params)


FORMATS = {
    "rounded": lambda tx: jaxfused.stochastic_rounding(jaxfused.compact(tx)),
    "24 bits": lambda tx: jaxfused.master_weights(
        jaxfused.compact(tx, moments="bfloat16"), bits=24
    ),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", FORMATS)
def test_the_rounding_noise_is_the_same(backend, name, axis):
    """With other noise, half of the elements would differ."""
    params = layered.parameters("bfloat16")
    params["layers"] = jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), params["layers"])
    tx = FORMATS[name](adam(jaxfused))
    step = train_step(
        tx, lambda x, w: scanned(x, jax.tree.map(lambda w: jnp.moveaxis(w, axis, 0), w))
    )
    args, how = (params, tx.init(params), TOKENS), "xla" if backend.name.endswith("xla") else None
    (largest,) = layered.backward_scans(in_backward(step), *args)
    assert largest <= LAYER
    got = backend.run(in_backward(step, implementation=how), *args)
    assert_nearly_all_equal(got[:2], jax.jit(step)(*args)[:2])


def assert_nearly_all_equal(got, expected):
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert a.dtype == b.dtype
        assert a.dtype == "float32" or jnp.mean(a != b) < 0.01


def test_under_vmap_each_member_has_the_noise_that_it_would_have():
    params = jax.tree.map(lambda x: jnp.stack([x, x]), layered.parameters("bfloat16"))
    step = train_step(tx := FORMATS["rounded"](adam(jaxfused)))
    args = params, jax.vmap(tx.init)(params), TOKENS
    got, expected = (jax.jit(jax.vmap(f, (0, 0, None)))(*args) for f in (in_backward(step), step))
    assert_nearly_all_equal(got[:2], expected[:2])


def narrow(tree):
    return jax.tree.map(lambda x: x.astype("bfloat16"), tree)


MODELS = {
    "remat": lambda x, w: scanned(x, w, jax.checkpoint(layered.layer)),
    "jit": jax.jit(scanned),
    "reversed and unrolled": lambda x, w: scanned(x, w, reverse=True, unroll=2),
    "cast inside": lambda x, w: scanned(x, w, lambda x, w: layered.layer(x, narrow(w))),
    "cast outside": lambda x, w: scanned(x, narrow(w)),
    "decay in the loss": lambda x, w: scanned(x, w) + jnp.sum(w["up"] ** 2) / 100,
    "a scan over tokens too": lambda x, w: lax.scan(
        lambda h, x: (h / 2 + x,) * 2, x[0], scanned(x, w)
    )[1],
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    step = train_step(tx := clipped(), MODELS[name])
    passes = 3 if "tokens" in name else 2
    check(
        step, (PARAMS, tx.init(PARAMS), TOKENS), passes, tolerance=1e-2 if "cast" in name else 2e-5
    )


@pytest.mark.parametrize(("make", "passes"), [(adam, 2), (clipped, 4)])
def test_two_stacks(make, passes):
    params = PARAMS | {"layers": [layered.stack(), layered.stack(seed=1)]}
    step = train_step(tx := make(), lambda x, w: scanned(scanned(x, w[0]), w[1]))
    check(step, (params, tx.init(params), TOKENS), passes)


def test_a_stack_of_one_layer():
    params = PARAMS | {"layers": jax.tree.map(lambda x: x[:1], PARAMS["layers"])}
    check(train_step(adam()), (params, adam().init(params), TOKENS), 1)


def test_logged_norms_cost_no_pass():
    def log(*trees):
        by_layer = [jnp.sqrt(jnp.sum(x["layers"]["up"] ** 2, (1, 2))) for x in trees]
        flat = [jnp.linalg.norm(x["layers"]["down"].ravel()) for x in trees]
        return list(map(optax.tree.norm, trees)), by_layer, flat

    check(train_step(adam(), log=log), (PARAMS, adam().init(PARAMS), TOKENS), 1)


def test_an_average_and_a_second_loss_read_the_new_parameters():
    def step(carry, state, tokens):
        params, state, *_ = train_step(adam())(carry[0], state, tokens)
        average = optax.incremental_update(params, carry[1], 0.1)
        return (params, average), state, layered.loss_with(scanned)(narrow(params), tokens)

    check(step, ((PARAMS, PARAMS), adam().init(PARAMS), TOKENS), 1, tolerance=1e-3)


@pytest.mark.parametrize("how", ["scan", "while", "cond", "jit"])
def test_a_step_inside_another_operation(how):
    def once(carry):
        return train_step(clipped())(*carry, TOKENS)[:2]

    def step(params, state, tokens):
        carry = params, state
        return {
            "scan": lambda: lax.fori_loop(0, 2, lambda _, x: once(x), carry),
            "while": lambda: lax.fori_loop(0, tokens[0] + 2, lambda _, x: once(x), carry),
            "cond": lambda: lax.cond(tokens[0] == 0, once, lambda x: x, carry),
            "jit": lambda: jax.jit(once)(carry),
        }[how]()

    check(step, (PARAMS, clipped().init(PARAMS), TOKENS), 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_fsdp(emulated, kind):
    mesh = meshes.line(kind=kind)

    def loss(params, x):
        def layer(x, w):
            whole = NamedSharding(mesh, P())
            gather = jax.reshard if kind is AxisType.Explicit else lax.with_sharding_constraint
            return layered.layer(x, jax.tree.map(lambda w: gather(w, whole), w))

        return jnp.mean(scanned(x, params, layer) ** 2)

    def step(params, state, x):
        updates, state = clipped().update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.device_put(PARAMS["layers"], NamedSharding(mesh, P(None, "x")))
    with jax.set_mesh(mesh):
        args = params, clipped().init(params), jax.device_put(PARAMS["embedding"], P())
        run = emulated.compile(in_backward(step), *args)
        assert run(*args)[0]["up"].sharding.is_equivalent_to(params["up"].sharding, 3)
        check(step, args, 2, run=run)


@pytest.mark.parametrize("wrap", [jaxfused.fuse_fn, in_backward])
def test_8_bit_moments_keep_the_kernels_on_an_explicit_mesh_that_is_not_set(wrap):
    mesh, tx = meshes.line(kind=AxisType.Explicit), jaxfused.compact(adam(jaxfused))
    params = jax.device_put(jnp.ones((LAYERS, 64, 64)), NamedSharding(mesh, P(None, "x")))
    with jax.set_mesh(mesh):
        state = tx.init(params)

    def step(params, state):
        grads = jax.grad(lambda w: lax.scan(lambda x, w: (x * jnp.sum(w**2), None), one, w)[0])
        updates, state = tx.update(grads(params), state, params)
        return optax.apply_updates(params, updates), state

    one = jax.device_put(jnp.ones(()), NamedSharding(mesh, P()))
    found = jaxfused.explain(jax.jit(wrap(step), donate_argnums=(0, 1)), params, state)
    assert found.on_kernels == params.size
    assert "plain XLA" not in " ".join(found.not_fused)


def test_data_parallel_shard_map():
    def local(params, state, tokens):
        grads = jax.grad(lambda p: lax.pmean(layered.loss_with(scanned)(p, tokens), "x"))(params)
        updates, state = clipped().update(grads, state, params)
        return optax.apply_updates(params, updates), state

    step = jax.shard_map(local, mesh=meshes.line(), in_specs=(P(), P(), P("x")), out_specs=P())
    check(step, (PARAMS, clipped().init(PARAMS), jnp.tile(TOKENS, 2)), 2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(WIDTH, precision="highest")(jnp.tanh(nn.Dense(HIDDEN)(x))), None


@pytest.mark.parametrize("axis", [0, 1])
def test_linen(axis):
    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": LAYERS}
    model, x = nn.scan(nn.remat(Block), **options)(), PARAMS["embedding"]

    def step(params, state, x):
        grads = jax.grad(lambda p: jnp.mean(model.apply(p, x, None)[0] ** 2))(params)
        updates, state = clipped().update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(0), x, None)
    check(step, (params, clipped().init(params), x), 2)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.remat], ids=["plain", "remat"])
def test_nnx(wrap):
    def step(model, optimizer, x):
        apply = nnx.scan(wrap(lambda x, layer: jnp.tanh(layer(x))), out_axes=nnx.Carry)
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(apply(x, model) ** 2))(model))

    def trained(step):
        make = nnx.vmap(lambda key: nnx.Linear(HIDDEN, HIDDEN, rngs=nnx.Rngs(key)))
        model = make(jax.random.split(jax.random.key(0), LAYERS))
        objects, x = (model, nnx.Optimizer(model, clipped(), wrt=nnx.Param)), jnp.ones((2, HIDDEN))
        for _ in range(2):
            step(*objects, x)
        return jax.tree.leaves(nnx.state(objects)), jaxfused.explain(step, *objects, x)

    got, explanation = trained(nnx.jit(in_backward(step)))
    ref.assert_close(got, trained(nnx.jit(step))[0], 2e-5)
    assert "runs 2 times" in str(explanation)


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (adam, 1),
        (clipped, 2),
        (lambda: clipped(jaxfused), 2),
        (OPTIMIZERS["apply_if_finite"][0], 2),
    ],
)
def test_unrolled_layers_repeat_their_backward_pass_for_a_sum(kernels, make, passes):
    params = layered.parameters(unrolled=True)
    step = train_step(tx := make(), jax.jit(layered.unrolled))
    args = params, tx.init(params), TOKENS
    got = layered.train(kernels.compile(in_backward(step), *args), *args)
    ref.assert_close(got, layered.train(jax.jit(step), *args), 2e-5)
    products = (
        jax.jit(in_backward(step))
        .trace(*args)
        .jaxpr.pretty_print(use_color=False)
        .count("dot_general")
    )
    assert products == (2 * LAYERS + 1) * (1 + 2 * passes)
    assert any("runs 2 times" in note for note in kernels.not_fused) == (passes == 2)


@pytest.mark.parametrize(("make", "moved"), [(adam, 28), (clipped, 32)])
def test_explain_counts_every_layer(make, moved):
    step = jax.jit(in_backward(train_step(make())), donate_argnums=(0, 1))
    found = jaxfused.explain(step, PARAMS, make().init(PARAMS), TOKENS)
    assert found.on_kernels == found.updated == optax.tree.size(PARAMS)
    assert found.bytes_per_parameter == pytest.approx(moved, abs=0.5)
    assert ("runs 2 times" in str(found)) == (make is clipped)
    assert not found.bytes_copied


def test_explain_counts_the_copies_of_layers_on_a_later_axis():
    params = PARAMS | {"layers": jax.tree.map(lambda x: x.swapaxes(0, 1), PARAMS["layers"])}
    step = train_step(adam(), lambda x, w: scanned(x, jax.tree.map(lambda w: w.swapaxes(0, 1), w)))
    step = jax.jit(in_backward(step), donate_argnums=(0, 1))
    found = jaxfused.explain(step, params, adam().init(params), TOKENS)
    # Three float32 arrays are each read and written on the way out, and again on the way back.
    assert found.bytes_copied == 48 * optax.tree.size(params["layers"])
    assert found.bytes_per_parameter == pytest.approx(28 + found.bytes_copied / found.parameters)
    assert "Copies of layers move 0.59 MB more" in str(found)


def test_under_a_vmap_inside_the_step_the_kernels_update_every_member():
    params = jax.tree.map(lambda x: jnp.stack([x, -x]), PARAMS)
    step = jax.vmap(train_step(adam()), (0, 0, None))
    args = params, jax.vmap(adam().init)(params), TOKENS
    found = jaxfused.explain(jax.jit(in_backward(step), donate_argnums=(0, 1)), *args)
    assert found.on_kernels == optax.tree.size(params)
    ref.assert_close(jax.jit(in_backward(step))(*args), jax.jit(step)(*args), 2e-5)


@pytest.mark.parametrize("where", ["gradients", "updates", "parameters"])
def test_a_tree_that_is_only_read_is_not_overwritten(where):
    """XLA would copy it, and then every stack after it."""

    def step(anchor, params, state):
        def pulled(tree, name):
            return optax.incremental_update(anchor, tree, 0.1) if name == where else tree

        grads = pulled(jax.grad(layered.loss_with(scanned))(params, TOKENS), "gradients")
        updates, state = adam().update(grads, state, params)
        return pulled(optax.apply_updates(params, pulled(updates, "updates")), "parameters"), state

    jaxpr = jax.make_jaxpr(step)(PARAMS, PARAMS, adam().init(PARAMS))
    flat = program.traced(functools.partial(Flattener(None), jaxpr), jaxpr).jaxpr
    replaced = Flow(flat, *stacks.first(flat)).stored.values()
    assert set(replaced) == {v for v in flat.invars[4:] if v.aval.shape[:1] == (LAYERS,)}


def test_two_passes_over_unrolled_layers_store_no_copy_of_the_parameters():
    """optax's LAMB masks each parameter for its norm, which needs nothing of the second pass."""
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.01))
    step = jax.jit(in_backward(train_step(tx, layered.unrolled)), donate_argnums=(0, 1))
    params = layered.parameters(unrolled=True)
    found = jaxfused.explain(step, params, tx.init(params), TOKENS)
    assert all(x.in_place == len(x.writes) for x in found.launches)
    assert found.on_kernels == found.updated == optax.tree.size(params)


def over_microbatches(body, add):
    def step(params, state, tokens):
        grad = jax.grad(layered.loss_with(body))
        updates, state = adam().update(
            add(lambda x: grad(params, x), params, tokens.reshape(2, -1)), state, params
        )
        return optax.apply_updates(params, updates), state

    return step


def by_scan(grad, params, batches):
    return lax.scan(
        lambda total, x: (optax.tree.add(total, grad(x)), None),
        optax.tree.zeros_like(params),
        batches,
    )[0]


def by_hand(grad, _, batches):
    return optax.tree.add(*map(grad, batches))


def indexed(x, layers):
    return lax.fori_loop(
        0, LAYERS, lambda i, x: layered.layer(x, jax.tree.map(lambda w: w[i], layers)), x
    )


@jax.custom_vjp
def prints_its_gradient(x):
    return x


prints_its_gradient.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.print("{}", g[0, 0]) or g,))


def printing(x, layers):
    return scanned(x, layers, lambda x, w: prints_its_gradient(layered.layer(x, w)))


REFUSED = {
    "`scan` takes gradients and updates no": over_microbatches(scanned, by_scan),
    "that `scan` makes for all layers": over_microbatches(scanned, by_hand),
    "is returned": train_step(adam(), log=lambda grads, *_: grads),
    "`cumsum` needs all layers": train_step(
        adam(), log=lambda g, *_: jnp.cumsum(g["layers"]["up"], 0).max()
    ),
    "`(remat2|checkpoint)` makes most": train_step(adam(), jax.checkpoint(scanned)),
    "`scan` makes most gradients": train_step(adam(), indexed),
    "`scan` makes most": train_step(
        adam(),
        lambda x, w: lax.map(lambda x: scanned(x, w), x.reshape(2, -1, WIDTH)).reshape(x.shape),
    ),
    "`pad` makes most": train_step(
        adam(),
        lambda x, w: layered.unrolled(x, [{k: w[k][i] for k in w} for i in range(LAYERS)]),
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_keep_all_gradients_is_refused(cause):
    with pytest.raises(ValueError, match=f"`in_backward=True` cannot.*{cause}"):
        jax.eval_shape(in_backward(REFUSED[cause]), PARAMS, adam().init(PARAMS), TOKENS)


@pytest.mark.parametrize(("add", "operation"), [(by_scan, "scan"), (by_hand, "add")])
def test_microbatches_of_unrolled_layers_are_refused(add, operation):
    params, step = layered.parameters(unrolled=True), over_microbatches(layered.unrolled, add)
    with pytest.raises(ValueError, match=f"`in_backward=True` cannot.*`{operation}`"):
        jax.eval_shape(in_backward(step), params, adam().init(params), TOKENS)


def test_returned_gradients_of_unrolled_layers_are_refused():
    params = layered.parameters(unrolled=True)
    step = train_step(adam(), layered.unrolled, log=lambda grads, *_: grads)
    with pytest.raises(ValueError, match="gradients or updates are returned"):
        jax.eval_shape(in_backward(step), params, adam().init(params), TOKENS)


def test_one_returned_array_with_the_shape_of_all_weights_is_no_reason_to_refuse():
    params = list(ref.draw([(HIDDEN, HIDDEN)] * 4, scale=0.1).values())

    def step(params, x):
        grads = jax.grad(lambda params: functools.reduce(jnp.dot, params, x).sum())(params)
        return optax.apply_updates(params, grads), x + 1, x + 2

    args = params, params[0]
    ref.assert_close(jax.jit(in_backward(step))(*args), jax.jit(step)(*args), 1e-5)


def test_layers_on_different_devices_of_an_explicit_mesh_are_refused():
    mesh = meshes.line(jax.devices("cpu")[:LAYERS], AxisType.Explicit)
    step = train_step(adam(), lambda x, w: scanned(x, jax.reshard(w, P())))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="`scan` makes most"):
        params = PARAMS | {"layers": jax.device_put(PARAMS["layers"], P("x"))}
        jax.eval_shape(in_backward(step), params, adam().init(params), TOKENS)


def test_layers_on_different_devices_of_an_auto_mesh_are_refused(emulated):
    sharding = NamedSharding(meshes.line(jax.devices("cpu")[:LAYERS], AxisType.Auto), P("x"))
    params = PARAMS | {"layers": jax.device_put(PARAMS["layers"], sharding)}
    with pytest.raises(ValueError, match="layers lie on different devices"):
        jax.jit(in_backward(train_step(adam()))).lower(params, adam().init(params), TOKENS)


def in_chunks(x):
    return lax.map(jnp.tanh, x.reshape(4, -1, WIDTH)).reshape(x.shape)


def recurrent(x, w):
    return lax.scan(lambda h, x: (h / 2 + x,) * 2, x[0], layered.layer(x, w))[1]


@pytest.mark.parametrize(
    "layer",
    [lambda x, w: in_chunks(jax.checkpoint(layered.layer)(x, w)), jax.checkpoint(recurrent)],
    ids=["chunks", "recurrent"],
)
def test_a_scan_over_tokens_is_not_taken_for_layers(layer):
    """As many tokens as the hidden width give activations the shape of a weight."""
    params = layered.parameters(unrolled=True)
    step = train_step(clipped(), lambda x, w: functools.reduce(layer, w, x))
    args = params, clipped().init(params), jnp.tile(TOKENS, HIDDEN // len(TOKENS))
    ref.assert_close(jax.jit(in_backward(step))(*args), jax.jit(step)(*args), 2e-5)


def test_a_small_stack_does_not_spare_unrolled_layers_their_second_pass():
    params = layered.parameters(unrolled=True)
    params["layers"] = params["layers"], jnp.ones((2, WIDTH))
    step = train_step(clipped(), lambda x, w: layered.unrolled(scanned(x, w[1], jnp.add), w[0]))
    args = params, clipped().init(params), TOKENS
    assert str(jax.make_jaxpr(in_backward(step))(*args)).count("dot_general") == 5 * (
        2 * LAYERS + 1
    )
    ref.assert_close(jax.jit(in_backward(step))(*args), jax.jit(step)(*args), 2e-5)


def test_an_effect_in_the_backward_pass_runs_once_or_is_refused(capsys):
    jax.jit(in_backward(train_step(adam(), printing)))(PARAMS, adam().init(PARAMS), TOKENS)
    jax.effects_barrier()
    assert len(capsys.readouterr().out.split()) == LAYERS
    with pytest.raises(ValueError, match="would run twice"):
        jax.eval_shape(
            in_backward(train_step(clipped(), printing)), PARAMS, clipped().init(PARAMS), TOKENS
        )


def test_a_derivative_through_the_step_is_refused():
    step = in_backward(train_step(adam()))
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda p: step(p, adam().init(p), TOKENS)[0]["layers"]["up"].sum())(PARAMS)


def test_a_bad_argument_is_named():
    with pytest.raises(TypeError, match="`in_backward` must be True or False"):
        jaxfused.fuse_fn(in_backward="yes")
