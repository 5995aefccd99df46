"""`compact` around optax's AdEMAMix and Simplified AdEMAMix."""

import pathlib
import pickle
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax import lax
from optax.contrib import ademamix, simplified_ademamix

import jaxfused
from jaxfused import compact, from_compact, to_compact
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.formats import distance, numpy_moments

pytestmark = pytest.mark.usefixtures("standard_promotion")

FIXTURES = pathlib.Path(__file__).parents[2] / "fixtures"
ONES = jnp.ones((64, 64))


def dtypes(state):
    return [x.dtype.name for x in jax.tree.leaves(state) if x.shape == ONES.shape]


@pytest.mark.parametrize(
    ("make", "stored", "size"),
    [
        (ademamix, ["int8", "bfloat16", "uint8"], 4.0625),
        (simplified_ademamix, ["int8", "uint8"], 2.0625),
    ],
)
def test_a_step_is_one_pass_in_place_and_follows_optax(kernels, make, stored, size):
    params, gradients = ref.problem([ONES.shape])
    new, state = kernels.train(compact(make(0.1)), params, gradients, launches=1)
    assert not kernels.not_fused and not kernels.copied_arrays
    assert all(x.in_place == len(x.writes) for x in kernels.launches)
    assert dtypes(state) == stored
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == size * ONES.size
    expected, full = ref.with_optax(make(0.1), params, gradients)
    assert distance(*jax.tree.leaves((new, expected, params))) < 0.08
    for pair in zip(*map(jax.tree.leaves, (from_compact(new, state)[1], full)), strict=True):
        assert distance(*pair) < 0.1


def test_a_full_state_converts_to_either_format():
    params, gradients = ref.problem([ONES.shape])
    carry = ref.with_optax(ademamix(0.1), params, gradients)
    for moments, error in ("int8", 2**-4), ("bfloat16", 2**-8):
        tx = compact(ademamix(0.1), moments=moments)
        converted = to_compact(tx, *carry)
        assert ref.types(converted[1]) == ref.types(tx.init(params))
        ref.assert_close(from_compact(*converted), carry, error)


def after(run, tx, grads, steps):
    """The weights and the state, from zero. `grads` is a function of the step."""

    def train(zeros):
        return lax.fori_loop(
            0, steps, lambda i, x: optax_step(tx)(*x, grads(i)), (zeros, tx.init(zeros))
        )

    return run(train, 0 * ONES)


def plainly(fn, *args):
    return jax.jit(fn)(*args)


def test_the_slow_moment_stays_near_float64_under_noisy_gradients():
    """In 8 bits it would be off by most of its size."""
    steps = 3000
    rows = 0.03 + np.random.default_rng(0).normal(size=(steps, 64))
    tx = compact(ademamix(1e-3), implementation="xla")
    carry = after(plainly, tx, lambda i: jnp.float32(rows)[i] * ONES, steps)
    m2, expected = from_compact(*carry)[1][0].m2, 1e-4 * 0.9999 ** np.arange(steps)[::-1] @ rows
    assert distance(m2, np.broadcast_to(expected, m2.shape)) < 0.15
    assert distance(m2.mean(0), expected) < 0.03  # Each row has other noise, and none has a bias.


@pytest.mark.parametrize(
    "tx",
    [ademamix(1e-3, b3=0.999), simplified_ademamix(1e-5, b2=0.999)],
    ids=["ademamix", "simplified"],
)
def test_a_spike_is_cut_from_every_moment_and_spares_its_neighbours(backend, tx):
    # A row for each size of spike and each step that it comes in, the first included.
    sizes, when = np.meshgrid(np.float32([1, 1e2, 1e4, 1e8, 1e14, 1e18, 1e20, 1e30]), [0, 200])
    sizes, when = np.tile(sizes.ravel(), 4), np.tile(when.ravel(), 4)

    def grads(i):
        return (1e-3 * ONES).at[:, 0].set(jnp.where(i == when, sizes, 1e-3))

    got, _ = after(backend.run, compact(tx, implementation=backend.implementation), grads, 300)
    expected, _ = after(plainly, tx, grads, 300)
    np.testing.assert_allclose(got[:, 1:32].mean(1), expected[:, 1], rtol=0.15)
    # Where the square overflows, Simplified AdEMAMix itself makes that weight NaN.
    bound, is_lost = 1.2 * abs(expected[:, :2]).max(1), np.isnan(expected[:, 0])
    assert ((abs(got[:, 0]) < bound) | is_lost).all()


@pytest.mark.parametrize(
    ("tx", "field"), [(ademamix(0.1), "m2"), (simplified_ademamix(0.1, b1=0.999), "m")]
)
def test_a_spike_takes_nothing_from_its_neighbours_long_memory(tx, field):
    steady = {"m1": 1, "m2": 1, "nu": 1, "m": 1024, "n": 1}  # Under gradients of 1.
    link, *rest = tx.init(ONES)
    link = link._replace(**{k: x * ONES for k, x in steady.items() if k in link._fields})
    link = jax.tree.map(lambda x: x.at[:, 1].set(1e-6) if x.ndim else x, link)  # A tight limit.
    small = compact(tx, implementation="xla")
    grads = ONES.at[:, 0].set(1e8).at[:, 1].set(0)
    carry = optax_step(small)(*to_compact(small, ONES, (link, *rest)), grads)
    moment = getattr(from_compact(*carry)[1][0], field)
    np.testing.assert_allclose(moment[:, 2:], steady[field], rtol=0.13)


PARTS = {"a": ademamix(0.01), "b": optax.adam(0.01), "c": simplified_ademamix(0.01)}


def partition(names, wrap=lambda tx: tx):
    return optax.partition({k: wrap(PARTS[k]) for k in names}, {k: k for k in names})


def test_beside_adam_it_is_compact_only_in_a_wrapper_of_its_own():
    params = dict.fromkeys("ab", ONES)
    assert dtypes(compact(partition("ab")).init(params)) == [*["float32"] * 3, "int8", "uint8"]
    apart = partition("ab", compact).init(params)
    assert dtypes(apart) == ["int8", "bfloat16", "uint8", "int8", "uint8"]


def assert_goes_on(tx, full, params, state, error):
    """The state was saved after one step with gradients of 0.5."""
    first, second = (optax.tree.scale(x, params) for x in (0.5, -0.25))
    expected = ref.with_optax(full, params, [first])[1]
    assert ref.types(state) == ref.types(tx.init(params))
    ref.assert_close(from_compact(params, state)[1], expected, error)
    updates, state = jax.jit(tx.update)(second, state, params)
    got = updates, from_compact(params, state)[1]
    ref.assert_close(got, full.update(second, expected, params), 4 * error)


@pytest.mark.parametrize("library", ["orbax.zip", "msgpack", "eqx", "pickle"])
def test_a_state_in_format_1_with_float32_ademamix_beside_adam_goes_on(library, tmp_path):
    tx, params = compact(partition("abc"), moments="bfloat16"), dict.fromkeys("abc", jnp.ones(3))
    path, like = FIXTURES / f"ademamix_beside_adam.{library}", tx.init(params)
    if library == "msgpack":
        state = serialization.from_bytes(like, path.read_bytes())
    elif library == "eqx":
        state = eqx.tree_deserialise_leaves(path, like)
    elif library == "pickle":
        state = jaxfused.upgrade(lambda _: pickle.loads(path.read_bytes()), like)
    else:
        shutil.unpack_archive(path, tmp_path / "saved")
        with ocp.StandardCheckpointer() as checkpointer:
            state = jaxfused.upgrade(lambda x: checkpointer.restore(tmp_path / "saved", x), like)
    assert_goes_on(tx, partition("abc"), params, state, 2**-7)


def test_a_saved_state_of_both_kinds_in_8_bits_goes_on():
    tx, params = compact(partition("ac")), dict.fromkeys("ac", ONES)
    saved = (FIXTURES / "ademamix_int8.msgpack").read_bytes()
    state = serialization.from_bytes(tx.init(params), saved)
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(serialization.msgpack_restore(saved)))
    codes = state.inner_state.inner_states["c"].inner_state[0].m["c"]
    np.testing.assert_array_equal(numpy_moments(codes, state.scales[3]["c"]), 0.5)
    assert_goes_on(tx, partition("ac"), params, state, 2**-3)
