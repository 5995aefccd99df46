"""Names for the values that JAX gives no precise type."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optax

PyTree: TypeAlias = Any
Leaf: TypeAlias = Any  # Usually an array. Also a Python number, a `float0` gradient or static data.
Params: TypeAlias = PyTree
Updates: TypeAlias = PyTree  # Gradients, or what a transformation has made of them.
State: TypeAlias = PyTree  # Of a transformation.
Mask: TypeAlias = PyTree | Callable[[Params], PyTree] | None  # Booleans, by leaf or by subtree.
Hyperparameter: TypeAlias = Any  # A Python number, or an array of one element that may be traced.
Transformation: TypeAlias = optax.GradientTransformationExtraArgs

Jaxpr: TypeAlias = Any  # Open or closed. Not every supported JAX has a class for each.
Equation: TypeAlias = Any  # Of a jaxpr, or of a trace that is still under way.
Atom: TypeAlias = Any  # A variable or a literal of a jaxpr.
Aval: TypeAlias = Any  # The type of an array: shape, dtype and sharding.
Operand: TypeAlias = Any  # What a primitive is bound to: an array, a tracer or a constant.
MlirValue: TypeAlias = Any
Device: TypeAlias = Any
Ref: TypeAlias = Any  # A buffer inside a Pallas kernel.
