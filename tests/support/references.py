"""Right answers that share no code with the product: optax, and float64 NumPy from the formula."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.support.backends import optax_step

# The relative error of a result stored in each dtype, over a few steps. In float32, Adam's
# `1 - 0.999**step` alone is off by up to 3e-5, in optax too.
TOLERANCE = {"float64": 1e-12, "float32": 3e-5, "float16": 2e-3, "bfloat16": 2e-2}


def draw(shapes, dtype="float32", seed=0, scale=1.0):
    """A dict of normal arrays. `dtype` is one name, or one for each shape."""
    rng = np.random.default_rng(seed)
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    return {
        f"leaf{i:04}": jnp.asarray(np.asarray(scale * rng.normal(size=shape)).astype(jnp.dtype(d)))
        for i, (shape, d) in enumerate(zip(shapes, dtypes, strict=True))
    }


def problem(shapes, dtype="float32", steps=3, grad_dtype=None):
    """Parameters, and gradients for each step."""
    return draw(shapes, dtype), [draw(shapes, grad_dtype or dtype, 1 + i) for i in range(steps)]


def with_optax(tx, params, gradients):
    with jax.numpy_dtype_promotion("standard"):
        state, step = tx.init(params), jax.jit(optax_step(tx))
        for grads in gradients:
            params, state = step(params, state, grads)
    return params, state


def optax_clip_adamw(rate=0.1, **options):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, **options))


def numpy_adamw(params, gradients, rate, max_norm=np.inf, decay=1e-4, b1=0.9, b2=0.999, eps=1e-8):
    """Parameters and both moments after clip + AdamW on a flat dict."""
    p = {k: np.asarray(x, np.float64) for k, x in params.items()}
    m, v = ({k: np.zeros_like(x) for k, x in p.items()} for _ in range(2))
    for t, grads in enumerate(gradients, 1):
        grads = {k: np.asarray(g, np.float64) for k, g in grads.items()}
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        for k, g in grads.items():
            g = g * max_norm / norm if norm > max_norm else g
            m[k] = b1 * m[k] + (1 - b1) * g
            v[k] = b2 * v[k] + (1 - b2) * g**2
            direction = (m[k] / (1 - b1**t)) / (np.sqrt(v[k] / (1 - b2**t)) + eps)
            p[k] = p[k] - rate * (direction + decay * p[k])
    return p, m, v


STANDARD = [(3.4445, -4.775, 2.0315)] * 5


def numpy_newton_schulz(x, rows=STANDARD, margin=1.0):
    """The iteration on the last two axes, done on the singular values."""
    u, s, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    s = s / (np.sqrt((s**2).sum(-1, keepdims=True)) + 1e-8) / margin
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s[..., None, :] @ vt


def numpy_muon(gradients, beta=0.95):
    """The orthogonalized Nesterov momentum of one leaf, at each step."""
    mu = 0
    for t, g in enumerate(map(np.float64, gradients), 1):
        mu = beta * mu + (1 - beta) * g
        yield numpy_newton_schulz(
            beta * mu / (1 - beta ** (t + 1)) + (1 - beta) * g / (1 - beta**t)
        )


def assert_close(got, expected, tolerance=None):
    """The same tree and shapes, and each leaf within a share of its largest element.

    chex takes one tolerance for a whole tree, and counts NaN as equal to NaN.
    """
    chex.assert_trees_all_equal_structs(got, expected)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        share = tolerance or TOLERANCE.get(x.dtype.name, 1e-5)
        wide = np.complex128 if jnp.iscomplexobj(x) else np.float64
        x, y = np.asarray(x).astype(wide), np.asarray(y).astype(wide)
        bound = share * np.abs(y).max(initial=0)
        np.testing.assert_allclose(x, y, 0, bound, False, jax.tree_util.keystr(path), strict=True)


def assert_same_bits(got, expected):
    """`chex.assert_trees_all_equal` would take -0.0 for 0.0, and any NaN for any other."""
    chex.assert_trees_all_equal_shapes_and_dtypes(got, expected)
    chex.assert_trees_all_equal_comparator(
        lambda x, y: np.asarray(x).tobytes() == np.asarray(y).tobytes(),
        lambda x, y: f"{x!r} has other bits than {y!r}",
        got,
        expected,
    )


def types(tree):
    """With weak types, which chex does not compare."""
    return jax.tree.map(lambda x: (x.shape, x.dtype, jax.typeof(x).weak_type), tree)
