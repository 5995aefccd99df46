"""Optimizers and norms that work along axes, on one device and on meshes."""

import functools
import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import fusing, meshes
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.formats import smallest

pytestmark = pytest.mark.usefixtures("standard_promotion")

SHAPES = [(130, 140), (140, 130), (3, 3, 16, 32), (20, 3, 24), (1, 200), (200, 3), (40,)]
adafactor = functools.partial(optax.adafactor, 0.05, min_dim_size_to_factor=8)


def unitwise(library):
    return optax.chain(optax.adaptive_grad_clip(0.5), library.adam(0.05))


def layer_norms(x):
    return jnp.linalg.norm(x.reshape(len(x), -1), axis=1)


def layerwise_trust(update, param):
    return jax.vmap(lambda u, p: u * jnp.linalg.norm(p) / jnp.linalg.norm(u))(update, param)


OPTIMIZERS = {
    "adafactor": adafactor(),
    "with momentum and decay": adafactor(momentum=0.9, weight_decay_rate=0.1),
    "with 16-bit momentum": adafactor(momentum=0.9, dtype_momentum=jnp.bfloat16),
    "with no scales": adafactor(multiply_by_parameter_scale=False, clipping_threshold=None),
    "with a mask": adafactor(
        weight_decay_rate=0.1, weight_decay_mask=lambda p: jax.tree.map(lambda x: x.ndim > 2, p)
    ),
    "with an offset": adafactor(decay_rate=0.5, decay_offset=-2, eps=1e-3),
    "unfactored": adafactor(factored=False),
    "guarded": optax.apply_if_finite(adafactor(), 3),
    "accumulated": optax.MultiSteps(adafactor(), 2),
    "sm3": optax.sm3(0.05),
    "unitwise": unitwise(optax),
    "centralized": optax.chain(optax.centralize(), optax.sgd(0.1)),
}


def assert_all_in_place(backend, params):
    writers = [launch for launch in backend.launches if launch.writes and launch.reads]
    assert all(launch.in_place == len(launch.writes) for launch in writers)
    assert sum(launch.elements for launch in writers) >= optax.tree.size(params)
    assert not backend.not_fused


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_runs_in_place_with_optaxs_numbers(kernels, name):
    params, gradients = ref.problem(SHAPES if name in ("adafactor", "sm3") else SHAPES[1:6:2])
    got = kernels.train(jaxfused.fuse(OPTIMIZERS[name]), params, gradients)
    tolerance = 1e-2 if "16-bit" in name else None
    ref.assert_close(got, ref.with_optax(OPTIMIZERS[name], params, gradients), tolerance)
    assert_all_in_place(kernels, params)


def test_adafactor_takes_three_passes_repeats_its_bits_and_copies_nothing(kernels):
    params, gradients = ref.problem([(130, 260)] * 16)
    params["leaf0000"] *= 0  # Its scale is the floor, which the sum's other branch gives.
    first, second = (kernels.train(jaxfused.fuse(adafactor()), params, gradients) for _ in "12")
    ref.assert_same_bits(first, second)
    ref.assert_close(first, ref.with_optax(adafactor(), params, gradients))
    assert sorted(len(x.reads) + len(x.writes) for x in kernels.launches) == [1, 1, 2, 3]
    assert not kernels.copied_arrays


@pytest.mark.parametrize("flag", [False, True])
def test_a_sum_over_a_leaf_or_a_constant_takes_the_chosen_one(kernels, flag):
    def fn(x, flag):
        return jnp.sum(jnp.where(flag, x, 3.0) ** 2, 1), jnp.sum(2 * jnp.where(flag, -1.0, x))

    fusing.check(kernels, fn, ref.draw([(5, 300)])["leaf0000"], flag)


def test_trust_ratios_and_logged_norms_of_each_layer_take_no_pass_of_their_own(kernels):
    trust = optax.stateless_with_tree_map(layerwise_trust)
    tx = optax.chain(optax.scale_by_adam(), trust, optax.scale(-0.1))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        logged = jax.tree.map(layer_norms, (grads, updates))
        whole = jax.tree.map(lambda x: jnp.linalg.norm(x.ravel()), params)
        return optax.apply_updates(params, updates), state, logged, whole

    params, (grads,) = ref.problem([(4, 30, 50), (4, 70), (4, 3, 3, 8, 8)], steps=1)
    fusing.check(kernels, step, params, tx.init(params), grads, launches=2, donate=(0, 1))
    assert_all_in_place(kernels, params)


def test_a_leaf_that_is_flattened_and_restored_stays_in_place(kernels):
    def fn(p, m, g):
        m = 0.5 * m + g.ravel()
        return (p.ravel() - m).reshape(p.shape), m

    p, m, g = ref.draw([(30, 70), (2100,), (70, 30)]).values()
    fusing.check(kernels, fn, p, m, g, launches=1, donate=(0, 1))
    assert kernels.launches[0].in_place == 2 and not kernels.copied_arrays


def test_empty_axes_and_short_rows_go_to_xla_and_explain_says_so(kernels):
    params, gradients = ref.problem([(0, 5), (5, 0), (200_000, 3), (40, 50)], steps=1)
    with pytest.warns(jaxfused.NotFusedWarning, match="only 2,000 of 602,000.*cannot tile"):
        got = kernels.train(jaxfused.fuse(unitwise(optax)), params, gradients, launches=2)
    ref.assert_close(got, ref.with_optax(unitwise(optax), params, gradients))
    assert [launch.elements for launch in kernels.launches] == [2000, 2000]
    assert "cannot tile" in str(jaxfused.explain(jaxfused.fuse(unitwise(optax)), params))


@pytest.mark.parametrize("wrap", [jaxfused.fuse, jaxfused.skip_nonfinite])
@pytest.mark.parametrize(
    "link", [optax.adaptive_grad_clip(0.5), optax.add_noise(0.1, 0.5, 0)], ids=["clip", "noise"]
)
def test_a_wrapper_leaves_as_many_parameters_on_the_kernels_as_there_were(kernels, wrap, link):
    params, gradients = ref.problem([(200_000, 3), (40, 50)], steps=1)
    got, _ = kernels.train(wrap(optax.chain(link, jaxfused.adam(0.05))), params, gradients)
    expected, _ = ref.with_optax(optax.chain(link, optax.adam(0.05)), params, gradients)
    ref.assert_close(got, expected)
    assert sum(x.elements for x in kernels.launches if x.in_place == 3) == optax.tree.size(params)


def test_groups_and_rounding_noise_are_the_same_in_strips(kernels):
    def train(implementation):
        scale = optax.stateless_with_tree_map(lambda g, _: g * jnp.abs(g).max(0, keepdims=True))
        tx = smallest(optax.chain(scale, optax.sgd(0.5, 0.5)), implementation=implementation)
        return tx, (params, tx.init(params), grads)

    params, (grads,) = ref.problem([(37, 160), (33, 132)], "bfloat16", steps=1)
    (ours, args), (plain, _) = train(None), train("xla")
    expected = jax.jit(optax_step(plain))(*args)
    ref.assert_same_bits(kernels.run(optax_step(ours), *args, donate=(0, 1)), expected)
    assert not kernels.not_fused


def random_function(rng, shape):
    """Reduces along random axes and broadcasts the results, in the leaf's shape or another."""
    steps = []
    for _ in range(rng.randrange(1, 4)):
        cut = rng.randrange(len(shape) + 1)
        other = math.prod(shape[:cut]), math.prod(shape[cut:])
        seen = rng.choice([shape, shape, other])
        axes = tuple(rng.sample(range(len(seen)), rng.randrange(1, len(seen) + 1)))
        steps.append((seen, axes, rng.choice(["sum", "max", "min"])))

    def fn(x):
        found = []
        for seen, axes, fold in steps:
            y = x.reshape(seen)
            found.append(getattr(y, fold)(axes, keepdims=True))
            x = (y + (found[-1] > 3).astype(x.dtype) - found[-1].clip(-1, 1)).reshape(shape)
        return x, [y.squeeze() for y in found]

    return fn


@pytest.mark.parametrize("seed", range(30))
def test_random_work_along_axes_is_numpys(kernels, seed):
    rng = random.Random(seed)
    shape = (*rng.choices([1, 2, 3, 33], k=rng.randrange(1, 3)), rng.choice([3, 40, 129, 260]))
    fn = random_function(rng, shape)
    x = np.random.default_rng(seed).integers(-4, 5, shape).astype("float32")
    fused = jaxfused.fuse_fn(fn, implementation=rng.choice([None, "pallas"]))
    ref.assert_close(kernels.run(fused, jnp.array(x), donate=0), fn(x), 1e-9)


KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def groups_of_all_reduces(fn, *args):
    """For each all-reduce, how many devices it joins. Newer JAX lists axes in place of devices."""
    text, sizes = jax.jit(fn).lower(*args).as_text(), {"data": 4, "model": 2}

    def devices(line):
        listed = re.findall(r"tensor<\d+x(\d+)xi64>", line)
        return math.prod([*map(int, listed), *map(sizes.get, re.findall(r'name = "(\w+)"', line))])

    return sorted(devices(line) for line in text.splitlines() if "stablehlo.all_reduce" in line)


@KINDS
@pytest.mark.parametrize(
    ("spec", "axes", "groups"),
    [
        (P("data"), [(1, 2)], []),
        (P("data", "model"), [(1, 2)], [2]),
        (P("model", None, "data"), [(1, 2), (2,)], [4]),
        (P(None, "data"), [(1,), (2,), (0, 1, 2)], [4]),
        (P(None, "data", "model"), [(1,), (2,)], [2, 4]),
        (P(None, ("data", "model")), [(0, 1)], [8]),
    ],
)
def test_an_all_reduce_runs_over_the_reduced_dimensions_alone(emulated, kind, spec, axes, groups):
    def fn(leaves):
        sums = [[x.sum(a, keepdims=True) for a in axes] for x in leaves]
        return [sum(own, x) for x, own in zip(leaves, sums, strict=True)], sums

    leaves = [np.arange(4 * 16 * n, dtype="float32").reshape(4, 16, n) % 5 for n in (8, 8, 24)]
    mesh = meshes.grid(kind)
    with jax.set_mesh(mesh):
        placed = jax.device_put(leaves, NamedSharding(mesh, spec))
        compiled = emulated.compile(jaxfused.fuse_fn(fn), placed, launches=2, donate=0)
        assert groups_of_all_reduces(jaxfused.fuse_fn(fn), placed) == groups
        ref.assert_same_bits(compiled(placed), fn(leaves))
    assert list(meshes.collectives(compiled).elements()) == ["all-reduce"] * len(groups)


@KINDS
@pytest.mark.parametrize("name", ["adafactor", "sm3", "unitwise", "layers"])
def test_an_optimizer_on_a_mesh_has_optaxs_numbers(emulated, kind, name):
    if (name, kind) == ("unitwise", AxisType.Explicit):
        name = "centralized"  # The shardings in optax's own clip do not pass the type check.
    layers = optax.chain(optax.stateless_with_tree_map(layerwise_trust), optax.sgd(0.1))
    tx, mesh = {**OPTIMIZERS, "layers": layers}[name], meshes.grid(kind)
    params, (grads,) = ref.problem([(16, 32), (16, 32), (32, 16), (4, 16, 24), (16, 8)], steps=1)
    specs = [P("data", "model"), P("data"), P(None, "model"), P("model", "data"), P()]
    expected = ref.with_optax(tx, params, [grads])
    with jax.set_mesh(mesh):
        params, grads = (meshes.place(tree, mesh, specs) for tree in (params, grads))
        state = jax.device_put(jax.device_get(tx.init(jax.device_get(params))), P())
        got = emulated.run(optax_step(jaxfused.fuse(tx)), params, state, grads, donate=0)
    ref.assert_close(got, expected)
    written = [launch for launch in emulated.launches if launch.in_place]
    assert sum(launch.elements for launch in written) == 64 + 128 + 256 + 192 + 128


@pytest.mark.filterwarnings("ignore:The optimizer updates only")
def test_work_inside_auto_axes_keeps_its_own_kind_of_mesh(emulated):
    @jax.sharding.auto_axes(out_sharding=P("data"))
    def inside(x):
        return x / jnp.where(x.sum() > 0, x, 1.0).sum(1, keepdims=True)

    def fn(xs):
        return [(inside(x) * x.sum(), jax.vmap(lambda row: jnp.repeat(row, 4))(x)) for x in xs]

    with jax.set_mesh(meshes.grid(AxisType.Explicit)):
        fusing.check(emulated, fn, jax.device_put([np.ones((8, 16), "f4")] * 2, P("data")))
