"""A step that misses the kernels inside a `cond` leaves XLA free to merge the branches."""

import jax
import optax

import jaxfused
from tests.support import hlo
from tests.support.backends import optax_step
from tests.support.compile_only import compile_for, placed

LIBRARIES = {"jaxfused": jaxfused, "optax": optax}
SHAPES = [(64, 256), (1000, 32), (128,)]


def lower(devices, name):
    library = LIBRARIES[name]
    tx = optax.apply_if_finite(optax.chain(library.clip_by_global_norm(1.0), library.adamw(0.1)), 3)
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in SHAPES]
    types = placed((params, jax.eval_shape(tx.init, params), params), devices)
    return jax.jit(optax_step(tx), donate_argnums=(0, 1)).lower(*types)


def test_apply_if_finite_holds_no_kernel_and_no_more_conditionals_than_with_optax():
    ours, theirs = (compile_for("sm_90", lower, name) for name in LIBRARIES)
    assert ["`@jaxfused.fuse_fn`" in message for message in ours.warnings] == [True]
    assert hlo.conditionals(ours.text) <= hlo.conditionals(theirs.text)
    assert ours.kernels == 0
