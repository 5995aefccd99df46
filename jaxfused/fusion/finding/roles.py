"""What each equation of a train step is, and what is known of each value that it makes.

Shapes alone cannot tell `p - lr * g` from a residual layer's `x + f(x)`. But JAX records which
equations it has differentiated, and those are the model.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.planning.conditionals import TABLE_SIZE
from jaxfused.fusion.planning.graph import REDUCTIONS
from jaxfused.fusion.primitive import fused_p
from jaxfused.internals import editing, jaxprs
from jaxfused.pallas.multi_tensor import ops

RESHAPES = ("reshape", "squeeze")
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


class Content(enum.Flag):
    """What an equation is or holds, at any depth."""

    DERIVATIVE = enum.auto()
    BACKWARD_PASS = enum.auto()
    EFFECT = enum.auto()
    PRODUCT = enum.auto()
    SCOPE = enum.auto()  # A loop or a `shard_map`, into which a plan does not look.
    COND = enum.auto()
    # Such as a large transpose. It keeps the call or `cond` around it from counting as one pass.
    OTHER = enum.auto()


NOTHING = Content(0)
FIXED = Content.DERIVATIVE | Content.EFFECT  # Never part of a fused function.


class Trait(enum.Flag):
    """Of a value. One with both is a new parameter or a new moment, or on its way to being one."""

    GRADIENT = enum.auto()  # It is made from a gradient.
    CARRIED = enum.auto()  # It is an argument or a loop's carry, or made from one of its size.


NO_TRAIT = Trait(0)
UPDATED = Trait.GRADIENT | Trait.CARRIED


def size(atom: Atom) -> int:
    """A symbolic size counts as none."""
    found = getattr(atom.aval, "size", 0)
    return found if isinstance(found, int) else 0


def is_backward(eqn: Equation, *, in_context: bool = False) -> bool:
    return "transpose" in editing.transforms(eqn, in_context=in_context)


def is_model(eqn: Equation, *, in_context: bool = False) -> bool:
    return not {"jvp", "transpose"}.isdisjoint(editing.transforms(eqn, in_context=in_context))


def is_zeros(eqn: Equation) -> bool:
    is_constant = eqn.primitive.name == "broadcast_in_dim" and not editing.variables(eqn.invars)
    return is_constant and not np.any(eqn.invars[0].val)


def _is_inner_product(eqn: Equation) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    _, (batch, _) = eqn.params["dimension_numbers"]
    return eqn.outvars[0].aval.ndim == len(batch)


def _is_kernel_work(eqn: Equation) -> bool:
    name = eqn.primitive.name
    return (
        eqn.primitive is fused_p
        or ops.of(eqn) is not None
        or name in REDUCTIONS
        or name in RESHAPES
        or _is_inner_product(eqn)
    )


@editing.cache
def held_by(jaxpr: Jaxpr) -> Content:
    return functools.reduce(operator.or_, set(map(content, jaxpr.eqns)), NOTHING)


def content(eqn: Equation) -> Content:
    name, made_by, found = eqn.primitive.name, editing.transforms(eqn), NOTHING
    if "transpose" in made_by:
        return Content.DERIVATIVE | Content.BACKWARD_PASS
    if "jvp" in made_by:
        found |= Content.DERIVATIVE
    if jaxprs.has_effects(eqn) or editing.is_offloaded(eqn):
        found |= Content.EFFECT
    if _is_kernel_work(eqn):
        return found
    for inner in core.jaxprs_in_params(eqn.params):
        found |= held_by(inner)
    if name in _PRODUCTS:
        return found | Content.PRODUCT
    if name in jaxprs.BODIES:
        own = NOTHING if name in jaxprs.CALLS else Content.COND if name == "cond" else Content.SCOPE
        return found | own
    is_large = any(size(x) > TABLE_SIZE for x in (*eqn.invars, *eqn.outvars))
    return found | Content.OTHER if is_large or name == "random_bits" else found


class Role(enum.Enum):
    MODEL = enum.auto()  # It was differentiated.
    ONE_PASS = enum.auto()  # Work that kernels take, or a call or a `cond` of such work alone.
    PRODUCT = enum.auto()  # Or a lookup: either makes activations from parameters.
    NESTED = enum.auto()  # Any other call or `cond`, a loop or a `shard_map`.
    OTHER = enum.auto()


def role(eqn: Equation, held: Content) -> Role:
    name = eqn.primitive.name
    if is_model(eqn):
        return Role.MODEL
    if not held and (_is_kernel_work(eqn) or name in jaxprs.CALLS):
        return Role.ONE_PASS
    if name in jaxprs.BODIES and not _is_kernel_work(eqn):
        return Role.ONE_PASS if (name, held) == ("cond", Content.COND) else Role.NESTED
    return Role.PRODUCT if name in (*_PRODUCTS, "gather") else Role.OTHER


def union(traits: Iterable[Trait]) -> Trait:
    return functools.reduce(operator.or_, set(traits), NO_TRAIT)


def traits_of_results(eqn: Equation, own: Role, operands: Sequence[Trait]) -> list[Trait]:
    """Of an equation that is not nested.

    What new parameters make of a batch must have no trait, or it would pass for an update. So none
    passes a broadcast, nor a product with something that is no gradient.
    """
    if own is Role.MODEL:
        return [Trait.GRADIENT if is_backward(eqn) else NO_TRAIT] * len(eqn.outvars)
    sizes = list(map(size, eqn.invars))
    if own is Role.PRODUCT:
        is_gradient = all(
            Trait.GRADIENT in x for x, n in zip(operands, sizes, strict=True) if n > 1
        )
        return [Trait.GRADIENT if is_gradient else NO_TRAIT] * len(eqn.outvars)
    if own is Role.OTHER:
        return [union(operands)] * len(eqn.outvars)
    by_size: dict[int, Trait] = {}
    for trait, n in zip(operands, sizes, strict=True):
        by_size[n] = by_size.get(n, NO_TRAIT) | trait
    largest = max((n for n, trait in by_size.items() if Trait.GRADIENT in trait), default=-1)
    return [
        by_size.get(n, NO_TRAIT) | (Trait.GRADIENT if n <= largest else NO_TRAIT)
        for n in map(size, eqn.outvars)
    ]
