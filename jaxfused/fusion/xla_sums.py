"""Does a read-only launch's work in a form that XLA fuses with its neighbours.

XLA turns a `cond` into selects only if its branches hold nothing but simple work. A kernel or a
barrier there keeps the `cond`, and all that leaves it then takes a pass through memory. That makes
`optax.apply_if_finite` around the clip and AdamW 40% slower than with optax's own.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused.pallas import emulation, ops
from jaxfused.pallas.spec import Columns, Program, Results, Scalars


def run(program: Program, scalars: Scalars, arrays: Columns) -> Results:
    """See `pallas.spec.Executor`; but here each leaf is one block."""
    identities = tuple(map(ops.identity, program.accumulators))
    pairs = [ops.FOLDS[reduction.fold].pair for reduction in program.reductions]

    def fold(xs: Sequence[jax.Array], ys: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(pair(x, y) for pair, x, y in zip(pairs, xs, ys, strict=True))

    # One reduction of several arrays, since XLA finishes each reduction in a launch of its own.
    totals = [
        lax.reduce(tuple(terms), identities, fold, range(terms[0].ndim))
        for _, terms in emulation.evaluate(program, scalars, arrays)
    ]
    rows = [jnp.stack(row) for row in zip(*totals, strict=True)]
    return [], [jnp.stack([rows[i] for i in numbers]) for numbers in program.partials_rows.values()]
