"""The keywords that optax lacks, against float64 NumPy and against torch."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref


def numpy_sgd(p, gradients, momentum, dampening=0, l2=0, nesterov=False):
    buffer = None
    for g in gradients:
        g = g + l2 * p
        buffer = g if buffer is None or not momentum else momentum * buffer + (1 - dampening) * g
        p = p - 0.1 * (g + momentum * buffer if nesterov else buffer)
    return p


def numpy_adagrad(p, gradients, initial_accumulator_value=0.1, eps=1e-7, eps_in_sqrt=True, l2=0):
    total = initial_accumulator_value
    for g in gradients:
        g = g + l2 * p
        total = total + g**2
        p = p - 0.1 * g / (np.sqrt(total + eps) if eps_in_sqrt else np.sqrt(total) + eps)
    return p


def numpy_adam(p, gradients, eps=1e-8, l2=0, weight_decay=0, max_trust_ratio=None):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        g = g + l2 * p
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        d = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + eps) + weight_decay * p
        if max_trust_ratio is not None and p.any() and d.any():
            d = d * min(np.linalg.norm(p) / np.linalg.norm(d), max_trust_ratio)
        p = p - 0.1 * d
    return p


TORCH_ADAGRAD = {"initial_accumulator_value": 0, "eps_in_sqrt": False, "eps": 0.1}
# Our name and options, the formula, and torch's name and options.
CASES = {
    "sgd l2": ("sgd", {"momentum": 0, "l2": 0.3}, numpy_sgd, "SGD", {"weight_decay": 0.3}),
    "dampening": (
        *("sgd", {"momentum": 0.9, "dampening": 0.4, "l2": 0.3}, numpy_sgd),
        *("SGD", {"momentum": 0.9, "dampening": 0.4, "weight_decay": 0.3}),
    ),
    "dampening alone": (
        *("sgd", {"momentum": 0, "dampening": 0.4}, numpy_sgd),
        *("SGD", {"dampening": 0.4}),
    ),
    "nesterov": (
        *("sgd", {"momentum": 0.9, "nesterov": True, "l2": 0.3}, numpy_sgd),
        *("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.3}),
    ),
    "adam l2": ("adam", {"l2": 0.3}, numpy_adam, "Adam", {"weight_decay": 0.3}),
    "adagrad": (
        *("adagrad", TORCH_ADAGRAD | {"l2": 0.3}, numpy_adagrad),
        *("Adagrad", {"eps": 0.1, "weight_decay": 0.3}),
    ),
    "adagrad l2": ("adagrad", {"l2": 0.3, "eps": 0.1}, numpy_adagrad),
    "adamw l2": ("adamw", {"l2": 0.3, "weight_decay": 0.2}, numpy_adam),
    "lamb": ("lamb", {"max_trust_ratio": 1.2, "eps": 1e-3, "weight_decay": 0.1}, numpy_adam),
}


def by_formula(formula, params, gradients, **options):
    def leaf(p, *grads):
        return formula(np.asarray(p, float), [np.asarray(g, float) for g in grads], **options)

    return jax.tree.map(leaf, params, *gradients)


@pytest.mark.parametrize("case", CASES)
def test_matches_float64_numpy(backend, x64, case):
    name, options, formula, *_ = CASES[case]
    params, gradients = ref.problem([(), (127,), (1025,)], "float64", steps=4)
    params["leaf0001"] *= 5  # For LAMB, one ratio over the limit and one under it.
    tx = getattr(jaxfused, name)(0.1, **options, implementation=backend.implementation)
    new, _ = backend.train(tx, params, gradients)
    ref.assert_close(new, by_formula(formula, params, gradients, **options))


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if len(case) > 3])
def test_matches_torch(kernels, case):
    torch = pytest.importorskip("torch")
    name, options, _, torch_name, torch_options = CASES[case]
    params, gradients = ref.problem([(127,), (5, 7)], steps=4)
    tensors = {k: torch.tensor(np.array(x)) for k, x in params.items()}
    optimizer = getattr(torch.optim, torch_name)(tensors.values(), lr=0.1, **torch_options)
    for grads in gradients:
        for k, tensor in tensors.items():
            tensor.grad = torch.tensor(np.array(grads[k]))
        optimizer.step()
    tx = getattr(jaxfused, name)(0.1, **options, implementation="pallas")
    new, _ = kernels.train(tx, params, gradients)
    ref.assert_close(new, {k: tensor.numpy() for k, tensor in tensors.items()})


@pytest.mark.parametrize("case", CASES)
def test_adds_nothing_to_the_state_and_takes_traced_values(case, standard_promotion):
    name, options, formula, *_ = CASES[case]
    params, gradients = ref.problem([(5,)])
    plain = getattr(optax, name)(0.1, **{k: options[k] for k in options.keys() & {"momentum"}})
    ours = getattr(jaxfused, name)(0.1, **options)
    assert ref.types(ours.init(params)) == ref.types(plain.init(params))
    injected = optax.inject_hyperparams(getattr(jaxfused, name))(0.1, **options)
    new, _ = ref.with_optax(injected, params, gradients)
    ref.assert_close(new, by_formula(formula, params, gradients, **options))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_first_step_is_not_dampened(backend, dtype):
    tx = jaxfused.sgd(1.0, 0.9, dampening=0.5, implementation=backend.implementation)
    new, state = backend.train(tx, jnp.zeros(2, dtype), [jnp.ones(2, dtype)] * 3)
    ref.assert_close((new, state[0].trace), (np.full(2, -1 - 1.4 - 1.76), np.full(2, 1.76)))


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(0, 999), st.sampled_from([None, "float16", "bfloat16"]))
def test_a_random_trace_that_comes_to_zero_is_still_dampened(backend, seed, stored):
    # Zero gradients, gradients that cancel the trace, and ones that underflow in float16.
    values = np.array([0, -0.0, 1, -1, 2, -2, 1e-12], "float32")
    gradients = list(np.random.default_rng(seed).choice(values, (4, 300)))
    options = {"momentum": 0.5, "dampening": 0.5}
    tx = jaxfused.sgd(
        0.1, **options, accumulator_dtype=stored, implementation=backend.implementation
    )
    new, _ = backend.train(tx, jnp.zeros(300), gradients)
    ref.assert_close(new, by_formula(numpy_sgd, np.zeros(300), gradients, **options))


def test_a_complex_trace_is_dampened_from_the_second_step():
    tx, gradients = jaxfused.sgd(0.1, 0.5, dampening=0.5), [jnp.array([1j, 0, 1 + 1j])] * 3
    new, _ = ref.with_optax(tx, jnp.zeros(3, "complex64"), gradients)
    ref.assert_close(new, numpy_sgd(np.zeros(3), np.array(gradients), 0.5, 0.5))


def test_dampening_keeps_the_derivative_where_the_trace_is_zero():
    def after_two_steps(grads):
        tx = jaxfused.sgd(1.0, 0.5, dampening=0.25)
        return ref.with_optax(tx, jnp.zeros(2), [grads, grads])[0].sum()

    assert jax.grad(after_two_steps)(jnp.array([0.0, 2])).tolist() == [-1 - 0.5 - 0.75] * 2


@pytest.mark.parametrize("case", CASES)
def test_python_numbers_work_under_disable_jit_and_the_guard(case):
    name, options, formula, *_ = CASES[case]
    params, gradients = [1.0, np.ones(2, "float32")], [[0.5, np.full(2, -2, "float32")]] * 2
    with jax.disable_jit():
        tx = jaxfused.skip_nonfinite(getattr(jaxfused, name)(0.1, **options))
        new, _ = ref.with_optax(tx, params, gradients)
    ref.assert_close(new, by_formula(formula, params, gradients, **options))


def test_the_mask_spares_a_leaf_both_kinds_of_decay(backend):
    params, gradients = ref.problem([(5,), (6,)])
    options = {"l2": 0.3, "weight_decay": 0.2}
    mask = {"leaf0000": True, "leaf0001": False}
    tx = jaxfused.adamw(0.1, **options, mask=mask, implementation=backend.implementation)
    decayed, spared = (by_formula(numpy_adam, params, gradients, **x) for x in (options, {}))
    expected = {k: (decayed if mask[k] else spared)[k] for k in mask}
    ref.assert_close(backend.train(tx, params, gradients)[0], expected)


def test_l2_needs_the_parameters():
    tx, x = jaxfused.sgd(0.1, l2=0.1), jnp.ones(2)
    with pytest.raises(ValueError, match="`l2` needs the parameters"):
        tx.update(x, tx.init(x))


def test_adagrad_without_eps_leaves_a_zero_gradient_alone(backend):
    for eps_in_sqrt in True, False:
        tx = jaxfused.adagrad(
            1, 0, 0, eps_in_sqrt=eps_in_sqrt, implementation=backend.implementation
        )
        ref.assert_close(backend.train(tx, jnp.ones(2), [jnp.array([0.0, 4])])[0], np.array([1, 0]))


def test_lamb_on_a_large_float16_leaf(backend):
    ones = jnp.ones(70000, "float16")
    new, _ = backend.train(jaxfused.lamb(0.1, implementation=backend.implementation), ones, [ones])
    ref.assert_same_bits(new, jnp.full(70000, 0.9, "float16"))


@pytest.mark.parametrize("limit", [None, 0.5])
def test_lambs_ratio_is_right_over_the_whole_range_and_one_at_zero(backend, limit):
    sizes = [(1e30, 1), (1e-30, 1), (3e38, 1), (1e30, 1e-30), (1e-25, 1e-30), (0, 1), (1, 0)]
    direction = np.array([0.6, -1, 0.2], "float32")
    params = [np.float32(p) * direction[:n] for p, _ in sizes for n in (1, 3)]
    grads = [np.float32(g) * direction[:n] for _, g in sizes for n in (1, 3)]
    tx = jaxfused.lamb(0.1, max_trust_ratio=limit, implementation=backend.implementation)
    expected = by_formula(numpy_adam, params, [grads], eps=1e-6, max_trust_ratio=limit or np.inf)
    ref.assert_close(backend.train(tx, params, [grads])[0], expected)
