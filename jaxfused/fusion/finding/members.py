"""Chooses the equations of one jaxpr that are the optimizer.

A leaf is all the arrays that elementwise work ties to an updated one. The optimizer is the work on
leaves, with the scalars and statistics that it reads and makes.
"""

from collections.abc import Iterator, Set

from jaxfused._types import Atom
from jaxfused.fusion.finding.roles import FIXED, RESHAPES, UPDATED, Content, Role, Trait, size
from jaxfused.fusion.finding.scope import Scope, Step
from jaxfused.fusion.planning.graph import UnionFind
from jaxfused.fusion.primitive import fused_p


def _prepares_the_model(scope: Scope) -> set[Step]:
    """Such as the cast of the parameters. A kernel for it would keep XLA from fusing it."""
    found: set[Step] = set()
    for step in reversed(scope.steps):
        if not scope.follows_a_gradient(step) and any(
            user in found or user.role in (Role.MODEL, Role.PRODUCT, Role.NESTED)
            for user in scope.users_of(step)
        ):
            found.add(step)
    return found


def _gathers_gradients(scope: Scope) -> set[Step]:
    """The sums of the gradients of microbatches, and the elementwise work that leads to them.

    XLA adds each gradient as it is made, where a kernel would need them all at once.
    """
    elementwise = [
        x
        for x in scope.steps
        if x.role is Role.ONE_PASS and len(x.results) == 1 and len(set(map(size, x.arrays))) == 1
        if size(x.results[0]) > 1
    ]
    raw = (x.results for x in scope.steps if x.role is not Role.ONE_PASS)
    source = {v: v for results in raw for v in results if scope.trait(v) is Trait.GRADIENT}
    found: set[Step] = set()
    for step in elementwise:
        sources = {source[v] for v in step.operands if v in source and size(v) > 1}
        if sources and scope.trait(step.results[0]) is Trait.GRADIENT:
            source[step.results[0]] = sources.pop()
            if sources:
                found.add(step)
    for step in reversed(elementwise):
        if step.results[0] in source and not found.isdisjoint(scope.users_of(step)):
            found.add(step)
    return found


def _updated_arrays(scope: Scope, step: Step) -> Iterator[Atom]:
    """The results that must reach memory, and not only for the sake of a model."""
    if step.eqn.primitive is fused_p and step.eqn.params["route"].elements:
        yield from step.arrays
    for v in step.results:
        if scope.trait(v) is UPDATED and size(v) > 1:
            roles = {user.role for user in scope.users[v]}
            if v in scope.outputs or not roles.isdisjoint((Role.NESTED, Role.OTHER)):
                yield v


def _leaf_arrays(scope: Scope, candidates: list[Step]) -> set[Atom]:
    ties = UnionFind()
    for step in candidates:
        first: dict[int, Atom] = {}
        for v in step.arrays:
            ties.union(v, first.setdefault(size(v), v))
    leaves = {ties.find(v) for step in candidates for v in _updated_arrays(scope, step)}
    return {v for step in candidates for v in step.arrays if ties.find(v) in leaves}


def _only_accumulates(scope: Scope, leaves: Set[Atom], preparing: Set[Step]) -> bool:
    """Whether a loop takes gradients, but changes nothing that its model reads.

    A model may also read a 16-bit copy of what is updated. That shows as a second dtype.
    """
    users = (user for v in leaves for user in scope.users[v])
    return (
        any(Content.BACKWARD_PASS in step.content for step in scope.steps)
        and not any(x in preparing or Content.DERIVATIVE in x.content for x in users)
        and len({v.aval.dtype for v in leaves & scope.outputs}) == 1
    )


def _between(scope: Scope, members: Set[Step]) -> set[Step]:
    """What else is done to the gradients on their way, such as the products of optax's Muon."""
    after: set[Step] = set()
    for step in scope.steps:
        may_join = not step.content & FIXED and scope.follows_a_gradient(step)
        if may_join and any(x in members or x in after for x in scope.makers_for(step)):
            after.add(step)
    found: set[Step] = set()
    for step in reversed(scope.steps):
        if step in after and any(x in members or x in found for x in scope.users_of(step)):
            found.add(step)
    return found


def _add_small_operands(scope: Scope, members: set[Step], free: Set[Step]) -> None:
    """Such as a schedule. The planner needs them to tell which leaves share a scalar."""
    added: set[Step] = set()
    for step in reversed(scope.steps):
        own = max(map(size, step.results), default=0)
        if step not in free or step in members or any(size(v) > own for v in step.operands):
            continue
        for user in scope.users_of(step):
            is_spread = own <= 1 or (len(user.results) == 1 and own < size(user.results[0]))
            if user in added or (user in members and is_spread):
                added.add(step)
    members |= added


def _add_small_results(scope: Scope, members: set[Step], free: Set[Step]) -> None:
    """Such as the sum of the leaves' norms, but nothing that meets a larger array."""
    for step in scope.steps:
        inside = [size(v) for v in step.operands if scope.maker.get(v) in members]
        if step in free and inside:
            sizes = list(map(size, step.eqn.invars))
            if max(sizes) <= max(inside) and max(map(size, step.results)) <= sum(sizes):
                members.add(step)


def _drop_last_reshapes(scope: Scope, members: set[Step]) -> None:
    """They cost XLA nothing, and often belong to a model that reads the new parameters."""
    for step in reversed(scope.steps):
        is_reshape = step.eqn.primitive.name in (*RESHAPES, "broadcast_in_dim")
        keeps_size = is_reshape and size(step.eqn.invars[0]) == size(step.results[0])
        if keeps_size and members.isdisjoint(scope.users_of(step)):
            members.discard(step)


def find(scope: Scope, *, in_loop: bool) -> set[Step]:
    preparing = _prepares_the_model(scope)
    apart = preparing | _gathers_gradients(scope)
    movable = [x for x in scope.steps if x not in apart and not x.content & FIXED]
    candidates = [x for x in movable if x.role is Role.ONE_PASS]
    leaves = _leaf_arrays(scope, candidates)
    if in_loop and _only_accumulates(scope, leaves, preparing):
        return set()  # XLA adds each gradient in the product that makes it.
    members = {x for x in candidates if x.arrays and max(x.arrays, key=size) in leaves}
    if members:
        members |= _between(scope, members)
        small = (x for x in movable if x.role is Role.OTHER and leaves.isdisjoint(x.arrays))
        free = {*candidates, *small}
        _add_small_results(scope, members, free)
        _add_small_operands(scope, members, free)
        _drop_last_reshapes(scope, members)
    return members
