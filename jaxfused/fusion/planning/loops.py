"""Keeps state in place across a `while_loop`, such as the one that refreshes SOAP's bases."""

import collections
from collections.abc import Callable, Set

from jax import lax

from jaxfused.fusion.planning.graph import Builder, Graph, Node, Value, before, live
from jaxfused.internals import jaxprs


def _loops(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.name == "while"]


def _carried(loop: Node) -> dict[Value, Value]:
    """From each value that enters to the one that leaves."""
    return dict(zip(loop.inputs[len(loop.inputs) - len(loop.outputs) :], loop.outputs, strict=True))


def last_in_buffer(graph: Graph) -> list[Value]:
    """Each input or, if only a loop reads it, what that leaves in its buffer."""
    values, loops = graph.inputs, _loops(graph)
    if not loops:
        return values
    readers = collections.Counter([*graph.outputs, *(v for x in graph.nodes for v in x.inputs)])
    for carried in map(_carried, loops):
        values = [carried.get(v, v) if readers[v] == 1 else v for v in values]
    return values


def _switch(loop: Node) -> int | None:
    """The position of the operand that is itself the loop's condition, if one is."""
    condition = jaxprs.opened(loop.eqn.params["cond_jaxpr"])
    if condition.eqns or condition.outvars[0].aval.shape or loop.eqn.params["cond_nconsts"]:
        return None
    positions = enumerate(condition.invars, loop.eqn.params["body_nconsts"])
    return next((i for i, var in positions if var is condition.outvars[0]), None)


def _may_communicate(loop: Node) -> bool:
    """In `shard_map` and `pmap` devices may have different flags, yet must all take part."""
    inside = jaxprs.equations(loop.eqn.params["body_jaxpr"])
    return any(x.effects or x.params.get("axis_names") or x.params.get("axis_name") for x in inside)


def _flag(node: Node) -> Value | None:
    """The one boolean by which a select takes its second case."""
    flag = before(node.inputs[0], "broadcast_in_dim") if node.name == "select_n" else None
    return flag if flag and flag.aval.shape == () and flag.dtype == bool else None


def _reached(graph: Graph, loop: Node, read: Callable[[Node], list[Value]]) -> Set[Value]:
    found = set(loop.outputs)
    for node in graph.nodes:
        if not found.isdisjoint(read(node)):
            found.update(node.outputs)
    return found


def _follow_guard(graph: Graph, loop: Node, switch: int) -> None:
    carried, after = _carried(loop), _reached(graph, loop, lambda node: node.inputs)
    undoing = [node for node in graph.nodes if _flag(node) and node.inputs[1] in carried]
    undoing = [node for node in undoing if node.inputs[2] in after]
    if not undoing or (flag := _flag(undoing[0])) is None or flag in after:
        return
    if_skipped = _reached(graph, loop, lambda x: x.inputs[:2] if _flag(x) is flag else x.inputs)
    if not if_skipped.isdisjoint(graph.outputs):
        return
    builder, same = Builder({}), dict[Value, Value]()
    loop.inputs[switch] = builder.call(lax.bitwise_and, loop.inputs[switch], flag)
    for node in undoing:
        if _flag(node) is flag and node.inputs[1].is_array:
            node.inputs[1] = carried[node.inputs[1]]
            if node.inputs[1] is node.inputs[2]:
                same[node.outputs[0]] = node.inputs[1]
    for values in graph.outputs, *(node.inputs for node in graph.nodes):
        values[:] = [same.get(v, v) for v in values]
    earlier = [node for node in graph.nodes if after.isdisjoint(node.outputs)]
    later = [node for node in graph.nodes if not after.isdisjoint(node.outputs)]
    graph.nodes = live([*earlier, *builder.nodes, *later], graph.outputs)


def follow_guards(graph: Graph) -> None:
    """If a guard can undo all that a loop leads to, has it skip the loop instead.

    The loop then returns the old state, of which the guard needs no copy.
    """
    for loop in _loops(graph):
        if (switch := _switch(loop)) is not None and not _may_communicate(loop):
            _follow_guard(graph, loop, switch)
