"""`fuse_fn` around steps that change NNX objects in place."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxfused
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
PARAMETERS = 8 * 8 + 3 * 8


class Model(nnx.Module):
    """Its layers share a matrix, and its dropouts a stream of random numbers."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.early, self.late = nnx.Dropout(0.2, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.late.rngs = self.early.rngs

    def __call__(self, x):
        return self.late(self.second(nnx.gelu(self.early(self.norm(self.first(x))))))


def objects():
    model, tx = Model(), optax.adamw(0.01, eps=1e-3)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.metrics.Average()


def train_step(model, optimizer, metrics, x):
    value, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
    optimizer.update(model, grads)
    metrics.update(values=value)
    return value


def arrays(tree):
    leaves = jax.tree.leaves(nnx.state(tree))
    return [x for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


WAYS = {
    "nnx.jit": lambda step, own: lambda x: nnx.jit(step, donate_argnums=(0, 1))(*own, x),
    "cached_partial": lambda step, own: nnx.cached_partial(nnx.jit(step), *own),
    "no jit": lambda step, own: lambda x: step(*own, x=x),
}


@pytest.mark.parametrize("way", WAYS)
def test_objects_change_as_without_it(kernels, way):
    ours, theirs = objects(), objects()
    fused, plain = WAYS[way](jaxfused.fuse_fn(train_step), ours), nnx.jit(train_step)
    for _ in range(3):
        ref.assert_close(fused(X), plain(*theirs, X))
    ref.assert_close(arrays(ours), arrays(theirs), 1e-3)
    assert ours[0].first.kernel is ours[0].second.kernel
    assert ours[1].step[...] == 3


@pytest.mark.parametrize("partial", [nnx.cached_partial, functools.partial])
def test_explain_takes_a_partial_and_changes_nothing(partial):
    own = objects()
    step = nnx.jit(jaxfused.fuse_fn(train_step), donate_argnums=(0, 1))
    plan = jaxfused.explain(partial(step, *own), X)
    assert (plan.on_kernels, plan.updated, plan.not_fused) == (PARAMETERS, PARAMETERS, ())
    assert [x.in_place for x in plan.launches] == [3]
    ref.assert_same_bits(arrays(own), arrays(objects()))


def test_an_object_that_is_only_read_may_come_from_outside_the_jit(emulated):
    teacher, ours, theirs = nnx.Linear(8, 8, rngs=nnx.Rngs(1)), objects(), objects()

    def distil(teacher, *own):
        return teacher, train_step(*own, teacher(X))

    for own, fn in (ours, jaxfused.fuse_fn(distil)), (theirs, distil):
        nnx.jit(lambda *own, fn=fn: fn(teacher, *own)[1])(*own)
    ref.assert_close(arrays(ours), arrays(theirs), 1e-3)
    assert not isinstance(teacher.kernel.get_value(), jax.core.Tracer)


def test_a_returned_object_is_the_one_that_was_passed(emulated):
    def body(_, own):
        train_step(*own, X)
        return own

    ours, theirs = objects(), objects()
    assert jaxfused.fuse_fn(body)(0, ours)[0] is ours[0]
    nnx.fori_loop(0, 2, jaxfused.fuse_fn(body), ours)
    nnx.fori_loop(0, 3, body, theirs)
    assert ours[1].step[...] == 3
    ref.assert_close(arrays(ours), arrays(theirs), 1e-3)


def test_a_clone_that_replaces_a_shared_object_keeps_the_old_values(emulated):
    def step(history, model, *others):
        history.layers[0] = nnx.clone(model)
        train_step(model, *others)

    own = objects()
    history = nnx.Sequential(own[0])
    nnx.jit(jaxfused.fuse_fn(step))(history, *own, X)
    ref.assert_same_bits(arrays(history), arrays(Model()))
    assert own[1].step[...] == 1


def test_attributes_and_trees_in_variables_may_change(emulated):
    def step(model, *others):
        model.losses = nnx.Intermediate((train_step(model, *others),))
        model.notes.set_value(model.notes.get_value() | {"seen": X.sum(0), "old": None})
        model.eval()

    ours, theirs = objects(), objects()
    for own, fn in (ours, jaxfused.fuse_fn(step)), (theirs, step):
        own[0].notes = nnx.Variable({"kept": jnp.ones(3), "old": jnp.ones(2)})
        nnx.jit(fn)(*own, X)
    assert ours[0].early.deterministic and len(ours[0].losses.get_value()) == 1
    assert nnx.graphdef(ours[0]) == nnx.graphdef(theirs[0])
    ref.assert_close(arrays(ours), arrays(theirs), 1e-3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    value: jax.Array


def test_a_change_to_any_other_object_is_refused():
    def double(box):
        box.value *= 2

    with pytest.raises(ValueError, match=r"changed `args\[0\].value`.*would be lost"):
        jaxfused.fuse_fn(double)(Box(jnp.ones(3)))


def test_no_framework_is_imported():
    program = (
        "import sys, jaxfused; jaxfused.fuse_fn(abs)(1.0); "
        "sys.exit(bool({'flax', 'equinox'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
