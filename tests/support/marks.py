"""Shows what a lowering rule at some place in a program would know of its surroundings."""

from jax.extend import core
from jax.interpreters import mlir

from jaxfused.internals import surroundings

_mark_p, _seen = core.Primitive("mark"), []
_mark_p.multiple_results = True
_mark_p.def_abstract_eval(lambda *avals: avals)
mark = _mark_p.bind  # Returns a list of its operands.


def _lower(ctx, *operands):
    _seen.append(surroundings.read(ctx))
    return operands


mlir.register_lowering(_mark_p, _lower, cacheable=False)


def around_the_mark(jitted, *args):
    """Of a program that calls `mark` once."""
    _seen.clear()
    jitted.lower(*args)
    (found,) = _seen
    return found
