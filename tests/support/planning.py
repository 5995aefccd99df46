"""Graphs and plans from types alone, and short descriptions of them."""

import jax

from jaxfused.fusion.planning import classify, graph, plan
from jaxfused.fusion.planning.rewrites import REWRITES
from tests.support.backends import by_step


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def graph_of(fn, *args, rewrites=REWRITES):
    return graph.build(jax.make_jaxpr(fn)(*args), rewrites)


def classified(fn, *args, **options):
    built = graph_of(fn, *args)
    classify.classify(built, **options)
    return built


def plan_of(fn, *args, donated=(), aliases=None, **options):
    """`donated` and `aliases` go by the numbers of the flat arguments and results."""
    aliases = aliases or {}
    donation = plan.Donation(frozenset({*donated, *aliases.values()}), aliases)
    return plan.make(jax.make_jaxpr(fn)(*args), donation, **options)


def plan_of_step(tx, params):
    """Each new parameter and each part of the new state has to end up where the old one was."""
    state = jax.eval_shape(tx.init, params)
    aliases = {i: i for i in range(len(jax.tree.leaves((params, state))))}
    return plan_of(by_step(tx), params, state, params, aliases=aliases)


def names(built):
    return [node.name for node in built.nodes]


def kinds(built):
    return [(node.name, node.kind.name) for node in built.nodes]
