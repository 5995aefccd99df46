"""Random programs around an optimizer's step, each a function of its seed.

A program keeps parameters, state and gradients in some storage, such as one flat vector, steps
inside some control flow, and edits the results. Those are the places where XLA moves buffers about.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxfused
from tests.support.backends import optax_step

# Some leaves fill whole 256-byte lines, and most do not. The longest take several blocks.
SHAPES = [(1,), (7,), (16,), (1025,), (9001,), (64, 64), (3, 1024), (33, 31), (2, 3, 5)]
ROWS = 3


def _clipped(library, tx, **options):
    return optax.chain(library.clip_by_global_norm(1.0, **options), tx)


# A large `eps` keeps each update a smooth function of its gradient.
OPTIMIZERS = {
    "sgd": lambda x, rate, **o: x.sgd(rate, **o),
    "momentum": lambda x, rate, **o: x.sgd(rate, 0.5, nesterov=True, **o),
    "adam": lambda x, rate, **o: x.adam(rate, 0.5, 0.75, eps=0.1, **o),
    "clip_adamw": lambda x, rate, **o: _clipped(x, x.adamw(rate, 0.5, 0.75, eps=0.1, **o), **o),
    "rmsprop": lambda x, rate, **o: x.rmsprop(rate, 0.75, eps=0.1, **o),
    "adagrad": lambda x, rate, **o: x.adagrad(rate, eps=0.1, **o),
    "lamb": lambda x, rate, **o: x.lamb(rate, 0.5, 0.75, eps=0.1, **o),
}
# From a maker of the optimizer and the `implementation` option to a step.
ROUTES = {
    "unchanged": lambda make, **o: optax_step(make(jaxfused, **o)),
    "step": lambda make, **o: lambda p, s, g: jaxfused.step(make(jaxfused), g, s, p, **o),
    "fuse": lambda make, **o: optax_step(jaxfused.fuse(make(optax), **o)),
    "fuse_fn": lambda make, **o: jaxfused.fuse_fn(optax_step(make(optax)), **o),
}


class Storage(NamedTuple):
    """How arrays are kept between steps. `i` is a row's number, known only at run time."""

    pack: Callable  # (NumPy leaves) to what is stored
    read: Callable  # (stored, the leaves' types, i) to leaves
    write: Callable  # (stored, leaves, i) to what is stored next


def _by_leaf(pack, read, write):
    return Storage(
        lambda leaves: list(map(pack, leaves)),
        lambda stored, _, i: [read(x, i) for x in stored],
        lambda stored, new, i: [write(x, y, i) for x, y in zip(stored, new, strict=True)],
    )


def _ravel(leaves, numpy=jnp):
    dtype = leaves[0].dtype if len({x.dtype for x in leaves}) == 1 else "float32"
    return numpy.concatenate([x.ravel().astype(dtype) for x in leaves])


def _unravel(flat, types, _):
    ends = itertools.accumulate(x.size for x in types)
    return [
        flat[end - x.size : end].reshape(x.shape).astype(x.dtype)
        for x, end in zip(types, ends, strict=True)
    ]


def _stack(x):
    return np.stack([np.roll(x, row) for row in range(ROWS)])


STORAGES = {
    "plain": _by_leaf(lambda x: x, lambda x, i: x, lambda x, y, i: y),
    "flat": Storage(lambda xs: _ravel(xs, np), _unravel, lambda _, new, i: _ravel(new)),
    "row": _by_leaf(_stack, lambda x, i: x[1], lambda x, y, i: x.at[1].set(y)),
    "other_row": _by_leaf(_stack, lambda x, i: x[2], lambda x, y, i: x.at[0].set(y)),
    "dynamic_row": _by_leaf(_stack, lambda x, i: x[i], lambda x, y, i: x.at[i].set(y)),
    "tail": _by_leaf(
        lambda x: np.concatenate([x[-1:], x]), lambda x, i: x[1:], lambda x, y, i: x.at[1:].set(y)
    ),
    "transposed": _by_leaf(lambda x: x.T.copy(), lambda x, i: x.T, lambda x, y, i: y.T),
}
EDITS = {
    "none": lambda x, i: x,
    "set": lambda x, i: x.at[0].set(1),
    "add": lambda x, i: x.at[-1].add(1),
    "dynamic_set": lambda x, i: x.at[i % len(x)].set(1),
    "flip": lambda x, i: x[::-1],
}


def _cond(step, choose):
    def run(carry, grads, i):
        return lax.cond(choose(i), step, lambda carry, *_: carry, carry, grads, i)

    return run


def _scan(step):
    def run(carry, grads, i):
        batches = jax.tree.map(lambda g: jnp.stack([g, g / 2]), grads)
        return lax.scan(lambda carry, g: (step(carry, g, i), None), carry, batches)[0]

    return run


def _history(step):
    """Keeps every step's result, and goes on from the first."""

    def run(carry, grads, i):
        _, history = lax.scan(lambda c, row: (step(c, grads, row),) * 2, carry, i + jnp.arange(2))
        return jax.tree.map(lambda x: x[i - 1], history)

    return run


# Each takes and gives a function from `(carry, grads, i)` to the next carry. `i` is 1 at the top.
CONTROLS = {
    "jit": jax.jit,
    "cond": lambda step: _cond(step, lambda i: i > 0),
    "skipped": lambda step: _cond(step, lambda i: i < 0),
    "scan": _scan,
    "history": lambda step: _history(lambda carry, grads, i: step(carry, grads, i % ROWS)),
    "twice": lambda step: lambda carry, grads, i: step(step(carry, grads, i), grads, i),
}


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    leaves: tuple  # The shape and dtype of each.
    optimizer: str
    route: str
    implementation: str | None
    storages: tuple  # Of parameters, state and gradients.
    edits: tuple  # Of the gradients, and of the new parameters.
    controls: tuple  # From the innermost out.
    rate_is_sliced: bool
    logs_norm: bool
    donated: tuple
    members: int  # Of a `vmap` around it all, or 0.

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        dtypes = rng.choice([["float32"]] * 5 + [["bfloat16"], ["float16"], ["float32", "float16"]])
        shapes = rng.choices(SHAPES[1:], k=1) + rng.choices(SHAPES, k=rng.randrange(3))
        return cls(
            seed,
            leaves=tuple((shape, rng.choice(dtypes)) for shape in shapes),
            optimizer=rng.choice(list(OPTIMIZERS)),
            route=rng.choice(list(ROUTES)),
            implementation=rng.choice([None, "pallas"]),
            storages=tuple(rng.choices(["plain", "plain", "flat", *STORAGES], k=3)),
            edits=tuple(rng.choices(["none", "none", *EDITS], k=2)),
            controls=tuple(rng.sample(list(CONTROLS), rng.choice([0, 0, 1, 1, 1, 2]))),
            rate_is_sliced=rng.random() < 0.3 and dtypes == ["float32"],
            logs_norm=rng.random() < 0.3,
            donated=tuple(i for i in range(3) if rng.random() < 0.5),
            members=rng.choice([0, 0, 0, 0, 0, 1, 2, 3]),
        )

    @property
    def tolerance(self):
        return max({"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}[d] for _, d in self.leaves)

    def _plain_optimizer(self, rate):
        """optax's, but for our own optimizers on 16-bit leaves, which keep other state."""
        is_narrow = any(dtype != "float32" for _, dtype in self.leaves)
        if is_narrow and self.route in ("unchanged", "step"):
            return OPTIMIZERS[self.optimizer](jaxfused, rate, implementation="xla")
        return OPTIMIZERS[self.optimizer](optax, rate)

    @functools.cached_property
    def _types(self):
        """The parameters', the state's arrays', and the whole state's."""
        params = [jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves]
        state = jax.eval_shape(self._plain_optimizer(0.5).init, params)
        return params, [x for x in jax.tree.leaves(state) if x.ndim], state

    def arguments(self):
        """NumPy arrays: parameters, state, gradients, some rates, and the number 1."""
        rng = np.random.default_rng(self.seed)
        if not self.members:
            return self._of_member(rng)
        members = [self._of_member(rng)[:-1] for _ in range(self.members)]
        return *jax.tree.map(lambda *xs: np.stack(xs), *members), np.int32(1)

    def _of_member(self, rng):
        params, moments, state = self._types

        def stored(name, types, low):
            leaves = [rng.uniform(low, 1, x.shape).astype(x.dtype) for x in types]
            return STORAGES[name].pack(leaves) if leaves else []

        kept = map(stored, self.storages, (params, moments, params), (-1, 0.1, -1))
        counts = [np.full((), 3, x.dtype) for x in jax.tree.leaves(state) if not x.ndim]
        rates = np.float32([9, 9, 9, 0.5, 9])
        return next(kept), (next(kept), counts), next(kept), rates, np.int32(1)

    def function(self, *, fused):
        params_types, moments_types, state_types = self._types
        for_params, for_moments, for_grads = (STORAGES[name] for name in self.storages)
        for_moments = for_moments if moments_types else STORAGES["plain"]
        edit_grad, edit_param = (EDITS[name] for name in self.edits)

        def program(params, state, grads, rates, i):
            rate = rates[3] if self.rate_is_sliced else 0.5
            make = functools.partial(OPTIMIZERS[self.optimizer], rate=rate)

            def step(carry, grads, i):
                params, (moments, counts), norm = carry
                leaves = for_params.read(params, params_types, i)
                grads = [edit_grad(g, i) for g in for_grads.read(grads, params_types, i)]
                by_rank = iter(counts), iter(for_moments.read(moments, moments_types, i))
                state = jax.tree.map(lambda x: next(by_rank[x.ndim > 0]), state_types)
                if self.logs_norm:
                    wide = optax.tree.cast(grads, "float32")
                    norm = jaxfused.global_norm(wide) if fused else optax.tree.norm(wide)
                if fused:
                    apply = ROUTES[self.route](make, implementation=self.implementation)
                else:
                    apply = optax_step(self._plain_optimizer(rate))
                leaves, state = apply(leaves, state, grads)
                # optax promotes the state of a tree with several dtypes.
                state = jax.tree.leaves(optax.tree.cast_like(state, state_types))
                params = for_params.write(params, [edit_param(x, i) for x in leaves], i)
                moments = for_moments.write(moments, [x for x in state if x.ndim], i)
                return params, (moments, [x for x in state if not x.ndim]), norm

            for name in self.controls:
                step = CONTROLS[name](step)
            return step((params, state, jnp.float32(0)), grads, i)

        return jax.vmap(program, (0, 0, 0, 0, None)) if self.members else program
