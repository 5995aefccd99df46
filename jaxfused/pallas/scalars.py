"""Packs a launch's scalars into one table for each dtype, so that XLA fills them in one kernel."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused.pallas.spec import Program, Scalars, carrier


def pack(program: Program, scalars: Scalars) -> dict[str, jax.Array]:
    """The tables, by the name of their dtype."""
    entries: dict[str, list[jax.Array]] = {}
    passed = (scalar for scalar in program.scalars if scalar.constant is None)
    for scalar, values in zip(passed, scalars, strict=True):
        dtype = carrier(scalar.dtype)
        entries.setdefault(dtype.name, []).append(values.reshape(-1).astype(dtype))
    return {name: jnp.concatenate(table) for name, table in entries.items()}


def unpack(
    program: Program, tables: Mapping[str, Any], leaf: jax.Array | int, leaves: int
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
        offset = offsets[dtype.name]
        values.append(tables[dtype.name][leaf + offset if scalar.per_leaf else offset])
        offsets[dtype.name] += leaves if scalar.per_leaf else 1
    return values
