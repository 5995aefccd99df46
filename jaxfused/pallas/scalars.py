"""Packs a launch's scalars into one table for each dtype, so that XLA fills them in one kernel."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused.pallas.spec import Columns, Program


def _carrier(dtype: np.dtype) -> np.dtype:
    """Booleans and 16-bit floats travel as float32, which holds them exactly."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def pack(program: Program, scalars: Columns) -> dict[str, jax.Array]:
    """The tables, by the name of their dtype."""
    entries: dict[str, list[jax.Array]] = {}
    passed = (scalar for scalar in program.scalars if scalar.constant is None)
    for scalar, values in zip(passed, scalars, strict=True):
        carrier = _carrier(scalar.dtype)
        entries.setdefault(carrier.name, []).extend(x.reshape(1).astype(carrier) for x in values)
    return {name: jnp.concatenate(table) for name, table in entries.items()}


def unpack(
    program: Program, tables: Mapping[str, Any], leaf: jax.Array | int, leaves: int
) -> list[jax.Array]:
    """Every scalar of one leaf, in its carrier dtype. The tables are arrays or kernel refs."""
    values, offsets = [], dict.fromkeys(tables, 0)
    for scalar in program.scalars:
        carrier = _carrier(scalar.dtype)
        if scalar.constant is not None:
            values.append(
                jnp.asarray(np.frombuffer(scalar.constant, scalar.dtype).astype(carrier)[0])
            )
            continue
        offset = offsets[carrier.name]
        values.append(tables[carrier.name][leaf + offset if scalar.per_leaf else offset])
        offsets[carrier.name] += leaves if scalar.per_leaf else 1
    return values
