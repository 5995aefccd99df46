"""The sharding that each leaf gets on a mesh."""

import jax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.shards import Evidence, Hint, Placement
from tests.support.planning import array, classified, kinds


def mesh_of(kind):
    return AbstractMesh((4, 2), ("data", "model"), (kind, kind))


MESH, X = mesh_of(AxisType.Auto), array(8, 6)


def hint(*spec, evidence=Evidence.STATED, of_argument=False):
    return Hint(evidence, NamedSharding(MESH, P(*spec)), of_argument)


def assigned(fn, args, hints, mesh=MESH):
    """`hints` are those of the arguments. The results have none."""
    graph = classified(fn, *args)
    shards.assign(graph, Placement(mesh, [*hints, *[None] * len(graph.outputs)]))
    return graph


def specs(values):
    return [value.sharding and value.sharding.spec for value in values]


def two_leaves(p, g, q, h):
    return p - g, q + h


def test_one_hint_shards_its_whole_leaf_and_no_other():
    graph = assigned(two_leaves, [X] * 4, [hint("data"), None, None, hint(None, "model")])
    rows, columns = P("data", None), P(None, "model")
    assert specs(graph.inputs + graph.outputs) == [rows, rows, columns, columns, rows, columns]
    assert kinds(graph) == [("sub", "MAP"), ("add", "MAP")]


@pytest.mark.parametrize(
    "unfit",
    [
        None,
        hint(None, "data"),
        Hint(Evidence.STATED, NamedSharding(AbstractMesh((2,), ("data",)), P("data"))),
    ],
    ids=["no hint", "uneven shards", "another mesh"],
)
def test_a_leaf_without_known_and_equal_shards_goes_to_xla(unfit):
    graph = assigned(two_leaves, [X] * 4, [hint("data"), None, unfit, None])
    assert kinds(graph) == [("sub", "MAP"), ("add", "UNPLACED")]


def test_a_constraint_is_a_hint_for_the_work_on_both_sides():
    def fn(x):
        return lax.cos(lax.with_sharding_constraint(lax.sin(x), hint("model").sharding))

    graph = assigned(fn, [X], [None])
    assert specs(graph.inputs + graph.outputs) == [P("model", None)] * 2


def test_on_an_explicit_mesh_the_types_say_it():
    mesh = mesh_of(AxisType.Explicit)
    x = X.update(sharding=NamedSharding(mesh, P("data", "model")))
    with jax.sharding.use_abstract_mesh(mesh):
        graph = assigned(lax.sin, [x], [None], mesh)
    assert specs(graph.outputs) == [P("data", "model")]


@pytest.mark.parametrize(
    ("weaker", "stronger"),
    [
        (hint("data", evidence=Evidence.WANTED), hint("model", evidence=Evidence.TIED)),
        (hint("data", evidence=Evidence.TIED), hint("model")),
        (hint("model"), hint("data")),
        (hint("data", "model"), hint("model", evidence=Evidence.TIED, of_argument=True)),
        (hint(of_argument=True), hint("model")),
    ],
    ids=["tied", "stated", "finer", "a sharded argument", "not a replicated argument"],
)
def test_the_strongest_hint(weaker, stronger):
    assert shards.strongest([weaker, None, stronger]) is stronger
    assert shards.strongest([stronger, weaker]) is stronger


def test_a_sharding_with_an_open_dimension_is_no_hint():
    assert shards.hint_from(hint("data", P.UNCONSTRAINED).sharding, Evidence.STATED) is None
    assert shards.hint_from(hint("data").sharding, Evidence.STATED) == hint("data")


@pytest.mark.parametrize(
    ("spec", "pieces", "scalars"),
    [((), 1, 0), (("data",), 4, 1), ((None, "model"), 2, 3), (("data", "model"), 8, 3)],
)
def test_a_position_needs_an_offset_and_two_scalars_for_each_later_split(spec, pieces, scalars):
    sharding = hint(*spec).sharding
    assert shards.count(sharding) == pieces
    assert shards.count_position_scalars(X.shape, sharding) == scalars
