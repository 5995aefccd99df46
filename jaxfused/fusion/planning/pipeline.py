"""Finishes one batch of matrices before the next begins, where each is worked on twice.

SOAP rotates a batch, runs Adam and rotates it back. Left to itself, XLA rotates all batches first,
since it counts what a launch writes in place as new memory. It then holds the gradients twice.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeGuard

from jaxfused.fusion.matrices import primitive
from jaxfused.fusion.planning.graph import MATRICES, Node, UnionFind, Value
from jaxfused.fusion.planning.plan import Launch, Plan, Stage

Unit = Node | Launch


def _is_round(unit: Unit) -> TypeGuard[Node]:
    return isinstance(unit, Node) and unit.name == MATRICES


def _operands(unit: Unit) -> list[Value]:
    """Its arrays, without what all rounds share."""
    if isinstance(unit, Launch):
        return [v for column in unit.arrays for v in column]
    if _is_round(unit):
        leaves = primitive.unpack(unit.inputs, unit.eqn.params["works"]).leaves
        return [v for leaf in leaves for v in leaf]
    return [v for v in unit.inputs if v.is_array]


def _results(unit: Unit) -> list[Value]:
    if isinstance(unit, Launch):
        return [v for column in unit.stores for v in column]
    return unit.outputs[1:] if _is_round(unit) else unit.outputs  # Without the token.


def _batches(plan: Plan, units: Sequence[Unit]) -> tuple[list[Unit], list[list[Unit]]]:
    """What needs no launch or round, and the rest in sets that have no value in common."""
    made = {v for x in units if isinstance(x, Launch) or _is_round(x) for v in _results(x)}
    together = UnionFind()
    for node in plan.graph.nodes:
        for value in made.intersection(node.inputs) if not _is_round(node) else ():
            made.update(node.outputs)
            for result in node.outputs:
                together.union(result, value)
    first, later = list[Unit](), list[Unit]()
    for unit in units:
        (first if made.isdisjoint(_results(unit)) else later).append(unit)
    for unit in later:
        shared = made.intersection(unit.inputs) if isinstance(unit, Node) else ()
        for value in *_operands(unit), *_results(unit), *shared:
            together.union(value, _results(unit)[0])
    batches: dict[Hashable, list[Unit]] = collections.defaultdict(list)
    for unit in later:
        batches[together.find(_results(unit)[0])].append(unit)
    return first, list(batches.values())


def _keeps_tokens_in_order(batches: Sequence[list[Unit]]) -> bool:
    rounds = [x for batch in batches for x in batch if _is_round(x)]
    made_by = {node.outputs[0]: i for i, node in enumerate(rounds)}
    return all(made_by.get(node.inputs[0], -1) < i for i, node in enumerate(rounds))


def _stages(units: Sequence[Unit]) -> Iterator[Stage]:
    return (Stage([], [x]) if isinstance(x, Launch) else Stage([x], []) for x in units)


def _tie(earlier: list[Unit], later: list[Unit]) -> list[Value]:
    """An operand of each unit that begins a batch, and a result of each that ends the last."""
    made, read = {v for x in later for v in _results(x)}, {v for x in earlier for v in _operands(x)}
    starts = (own[0] for own in map(_operands, later) if own and made.isdisjoint(own))
    ends = (_results(x) for x in earlier if isinstance(x, Launch))
    return list(dict.fromkeys([*starts, *(own[0] for own in ends if read.isdisjoint(own))]))


def stages(plan: Plan) -> list[Stage]:
    """The plan's stages or, after its last reduction, its units batch by batch."""
    reducing = (i + 1 for i, x in enumerate(plan.stages) if any(y.reductions for y in x.launches))
    start = max(reducing, default=0)
    units: list[Unit] = []
    for stage in plan.stages[start:]:
        units += [*stage.nodes, *stage.launches]
    rounds = [x for x in units if _is_round(x)]
    # Gradients that come one by one set the order themselves.
    if not rounds or any(x.eqn.params["in_order"] for x in rounds):
        return plan.stages
    first, batches = _batches(plan, units)
    long = [x for x in batches if sum(map(_is_round, x)) > 1]
    others = [x for x in batches if sum(map(_is_round, x)) <= 1]
    if len(long) < 2 or not _keeps_tokens_in_order([*others, *long]):
        return plan.stages
    ordered = [*plan.stages[:start], *_stages([*first, *(x for batch in others for x in batch)])]
    for earlier, batch in zip([[], *long], long, strict=False):
        ordered += [Stage([], [], _tie(earlier, batch) if earlier else []), *_stages(batch)]
    return ordered
