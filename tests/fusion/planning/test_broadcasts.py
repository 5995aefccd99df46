"""Each broadcast becomes one node, from the fewest values to the full shape."""

import jax
import jax.numpy as jnp

from tests.support.planning import array, graph_of, names


def test_an_implicit_broadcast_after_an_explicit_one_is_one_node():
    graph = graph_of(lambda x, s: x * s[:, None, None], array(2, 3, 4), array(2))
    assert names(graph) == ["broadcast_in_dim", "mul"]
    spread, product = graph.nodes
    assert spread.inputs == graph.inputs[1:] and spread.eqn.params["broadcast_dimensions"] == (0,)
    assert [value.aval.shape for value in product.inputs] == [(2, 3, 4)] * 2


def test_work_on_constants_that_members_share_is_done_on_a_scalar():
    graph = graph_of(jax.vmap(lambda x: x * jnp.exp(jnp.ones(x.shape))), array(2, 3, 4))
    shapes = [node.outputs[0].aval.shape for node in graph.nodes]
    assert list(zip(names(graph), shapes, strict=True))[-3:] == [
        ("exp", ()),
        ("broadcast_in_dim", (2, 3, 4)),
        ("mul", (2, 3, 4)),
    ]
