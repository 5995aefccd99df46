"""The helper for matrix optimizers, with a function that has state and whose results are exact."""

import contextlib
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxfused import fusion
from jaxfused.fusion.matrices import rounds
from tests.support import references as ref

FLOAT32 = np.dtype("float32")


@dataclasses.dataclass(frozen=True)
class Precondition:
    """Any piece that is out of place changes its results."""

    def __call__(self, arrays, shared, products):
        (x, statistics, weight), (decay,) = arrays, shared
        statistics = decay * statistics + x @ x.mT
        return [weight[:, None, None] * (statistics @ x), statistics]


def precondition(leaves, decay, axis_names=None):
    stacks = [tuple(range(x.ndim - 2)) for x, *_ in leaves]
    works = [
        fusion.Work(Precondition(), (axes,) * 3, (FLOAT32,) * 2, x.shape[-2] ** 2 * x.shape[-1])
        for axes, (x, *_) in zip(stacks, leaves, strict=True)
    ]
    return fusion.each_matrix(works, leaves, [decay], axis_names)


def in_numpy(leaves, decay):
    statistics = [decay * old + x @ x.mT for x, old, _ in leaves]
    return [
        [w[..., None, None] * (s @ x), s] for (x, _, w), s in zip(leaves, statistics, strict=True)
    ]


def draw(rng, shapes):
    def integers(*shape):
        return np.asarray(rng.integers(-3, 4, shape), FLOAT32)

    return [[integers(*x), integers(*x[:-1], x[-2]), integers(*x[:-2])] for x in shapes]


def random_spec(rng, names, shape):
    """Each axis of the mesh splits one axis of the array or none, in a random order."""
    places = {name: rng.integers(-1, len(shape)) for name in rng.permutation(names).tolist()}
    spec = [tuple(name for name, at in places.items() if at == i) for i in range(len(shape))]
    return [names if names and n % 8 == 0 else None for names, n in zip(spec, shape, strict=True)]


@pytest.mark.parametrize("seed", range(24))
def test_random_leaves_on_random_meshes_get_their_own_results_and_state(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for cap in "_IN_ORDER_BYTES", "_AT_ONCE_BYTES", "_STACK_BYTES":
        monkeypatch.setattr(rounds, cap, int(rng.choice([600, 2**20])))
    sizes = [(8,), (4, 2), (2, 2, 2), (1,), (2, 1)][seed % 5]
    names, kind = "abc"[: len(sizes)], [AxisType.Auto, AxisType.Explicit][seed % 2]
    mesh = jax.make_mesh(sizes, (*names,), (kind,) * len(sizes), devices=jax.devices("cpu"))
    shapes, specs = [], []
    for _ in range(3):
        shape = (*[(), (), (3,), (8,), (2, 8)][rng.integers(5)], *rng.choice([8, 16], 2).tolist())
        spec, count = (
            random_spec(rng, [*names], shape),
            rng.choice([1, 3, 9]) if len(shape) == 2 else 1,
        )
        state = spec if rng.integers(2) else random_spec(rng, [*names], (*shape[:-1], shape[-2]))
        shapes, specs = shapes + [shape] * count, specs + [[P(*spec), P(*state), P()]] * count
    leaves, chosen = draw(rng, shapes), [None, None, (), ("a",)][rng.integers(4)]
    placed = jax.device_put(leaves, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with jax.set_mesh(mesh) if rng.integers(2) else contextlib.nullcontext():
        got = jax.jit(lambda x: precondition(x, jnp.float32(2), chosen))(placed)
    ref.assert_same_bits(got, in_numpy(leaves, 2))
    if kind == AxisType.Explicit:
        assert ref.types(got) == ref.types([x[:2] for x in placed])
        assert all(
            x[0].sharding.is_equivalent_to(y[0].sharding, y[0].ndim)
            for x, y in zip(got, placed, strict=True)
        )


@pytest.mark.parametrize("in_axes", [(1, None), (None, 0), (1, 0)], ids=str)
def test_vmap_maps_the_matrices_or_what_they_share(in_axes):
    rng, decays = np.random.default_rng(0), np.float32([2, 3])
    members = [draw(rng, [(3, 4, 5), (4, 5)]) for _ in decays]
    (x, decay), stacked = in_axes, jax.tree.map(lambda *x: np.stack(x, min(1, x[0].ndim)), *members)
    axes = jax.tree.map(lambda x: min(1, x.ndim), members[0]) if x else None
    args = stacked if x else members[0], decays[0] if decay is None else decays
    got = jax.jit(jax.vmap(precondition, (axes, decay)))(*args)
    for i in range(2):
        expected = in_numpy(members[i * bool(x)], decays[i * (decay is not None)])
        ref.assert_same_bits(jax.tree.map(lambda x, i=i: x[i], got), expected)


def test_equal_matrices_form_batches_that_wait_for_one_another(monkeypatch):
    """Otherwise XLA may hold the temporaries of all at once."""
    monkeypatch.setattr(rounds, "_IN_ORDER_BYTES", 3 * 4 * 20)
    leaves = draw(np.random.default_rng(0), [(4, 5)] * 5 + [(6, 7)])
    text = jax.jit(precondition).lower(leaves, np.float32(2)).as_text()
    assert re.findall(r"call @matrix_batch\w*\(.*-> \(tensor<(\w+)xf32", text) == [
        "2x4x5",
        "3x4x5",
        "1x6x7",
    ]
    barriers = re.findall(r"(%\d+):(\d+) = stablehlo.optimization_barrier .*?(\S+) :", text)
    tokens = [f"{name}#{int(count) - 1}" for name, count, _ in barriers]
    assert len(barriers) == 6 and [token for *_, token in barriers[1:]] == tokens[:-1]
