"""Packs a launch's scalars into a few tables, so that XLA fills each in one kernel.

Those of each leaf stand apart from those of all. XLA merges kernels that share an operand, and one
kernel for the tables of all launches would make the first launch wait for the last one's gradients.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused.pallas.spec import Program, Scalar, Scalars, carrier

Table = tuple[str, bool]  # The name of a dtype, and whether the scalars differ by leaf.


def _table_of(scalar: Scalar) -> Table:
    return carrier(scalar.dtype).name, scalar.per_leaf


def pack(program: Program, scalars: Scalars) -> dict[Table, jax.Array]:
    entries: dict[Table, list[jax.Array]] = {}
    passed = (scalar for scalar in program.scalars if scalar.constant is None)
    for scalar, values in zip(passed, scalars, strict=True):
        dtype = carrier(scalar.dtype)
        entries.setdefault(_table_of(scalar), []).append(values.reshape(-1).astype(dtype))
    return {name: jnp.concatenate(table) for name, table in entries.items()}


def unpack(
    program: Program, tables: Mapping[Table, Any], leaf: jax.Array | int, leaves: int
) -> list[jax.Array]:
    """Every scalar of one leaf, in its carrier dtype. The tables are arrays or kernel refs."""
    values, offsets = [], dict.fromkeys(tables, 0)
    for scalar in program.scalars:
        dtype = carrier(scalar.dtype)
        if scalar.constant is not None:
            values.append(
                jnp.asarray(np.frombuffer(scalar.constant, scalar.dtype).astype(dtype)[0])
            )
            continue
        table = _table_of(scalar)
        values.append(tables[table][leaf + offsets[table] if scalar.per_leaf else offsets[table]])
        offsets[table] += leaves if scalar.per_leaf else 1
    return values
