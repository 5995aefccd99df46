"""SOAP against float64 NumPy, and its arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import jaxfused
from jaxfused.fusion.matrices import rounds
from jaxfused.fusion.planning import cuts
from tests.support import references as ref
from tests.support import soap
from tests.support.backends import optax_step

OPTIONS = {"b1": 0.8, "b2": 0.9, "eps": 1e-4}


def test_follows_the_paper_through_refreshes(backend):
    """With decay, a mask and a schedule. A vector takes AdamW."""
    params, rate = ref.draw([(6, 6), (6, 6), (5,)]), optax.linear_schedule(0.1, 0.05, 8)
    (first, second, vector), stacks = params, soap.gradients((2, 6, 6), 8).astype(np.float32)
    gradients = [{first: x[0], second: x[1], vector: x[0, 0, :5]} for x in stacks]
    options = {"shampoo_beta": 0.7, "precondition_frequency": 3, "precision": "highest"}
    mask = {first: True, second: False, vector: True}
    tx = jaxfused.soap(
        rate,
        weight_decay=0.5,
        weight_decay_mask=mask,
        implementation=backend.implementation,
        **OPTIONS | options,
    )
    got, _ = backend.train(tx, params, gradients)
    adamw = optax.adamw(rate, weight_decay=0.5, **OPTIONS)
    expected = ref.with_optax(adamw, params, gradients)[0]
    for key, stack in (first, stacks[:, 0]), (second, stacks[:, 1]):
        x = np.float64(params[key])
        for i, update in enumerate(soap.updates(stack, beta=0.7, period=3, **OPTIONS)):
            x = x - float(rate(i)) * (update + 0.5 * mask[key] * x)
        expected[key] = x.astype(np.float32)
    ref.assert_close(got, expected, 3e-4)
    assert all(x.in_place for x in backend.launches)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-3), ("bfloat16", 2e-2)])
def test_follows_the_paper_between_refreshes_with_the_products_kernel(
    kernels, few_tiles, precision, tolerance
):
    """Any basis of a null space is right, so the reference gets the bases."""
    grads = np.random.default_rng(0).normal(size=(9, 128, 256)).astype(np.float32)
    tx = jaxfused.soap(1.0, precision=precision, **OPTIONS | {"eps": 0.1})
    got, (state, *_) = kernels.train(tx, 0 * grads[0], grads)
    assert kernels.products == 2
    reference = soap.Reference(**OPTIONS | {"eps": 0.1}, beta=0.9)
    reference.update(grads[0])
    reference.bases = [np.float64(side.basis.T) for side in state.sides]
    for basis, statistic in zip(reference.bases, reference.statistics, strict=True):
        rotated = basis.T @ statistic @ basis
        assert abs(rotated - np.diag(rotated.diagonal())).max() < 1e-2 * rotated.max()
    expected = -sum(map(reference.update, grads[1:]))
    assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)
    for side, statistic in zip(state.sides, reference.statistics, strict=True):
        ref.assert_close(side.basis.T @ np.float64(side.statistic) @ side.basis, statistic, 1e-2)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_float64_stays_float64(emulated, x64, precision):
    grads = soap.gradients((6, 6), 8)
    tx = jaxfused.scale_by_soap(precondition_frequency=3, precision=precision, implementation="xla")
    got, state = soap.run(tx, grads)
    assert {x.dtype.name for x in jax.tree.leaves(state[1:])} == {"float64"}
    ref.assert_close(got, np.array(soap.updates(grads, period=3)), 1e-7)
    assert soap.distance_from_orthonormal(state.sides.rows.basis) < 1e-14


def test_complex_matrices_have_unitary_bases():
    grads = (soap.gradients((4, 4), 8) + 0.5j * soap.gradients((4, 4), 8, 1)).astype(np.complex64)
    got, _ = soap.run(jaxfused.scale_by_soap(precondition_frequency=3, **OPTIONS), grads)
    expected = soap.updates(grads, period=3, beta=0.9, **OPTIONS)
    np.testing.assert_allclose(got, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((4, 9), {"one_sided": True}, (0,)),
        ((9, 4), {"max_precond_dim": 8}, (1,)),
        ((1, 4), {"max_precond_dim": 3}, None),
    ],
    ids=str,
)
def test_a_long_side_is_not_rotated(shape, options, axes):
    grads = soap.gradients(shape, 8).astype(np.float32)
    tx = jaxfused.scale_by_soap(precondition_frequency=3, **OPTIONS | options)
    got, state = soap.run(tx, grads)
    assert [i for i, side in enumerate(state.sides) if side] == list(axes or ())
    if axes:
        expected = np.float32(soap.updates(grads, axes=axes, period=3, beta=0.9, **OPTIONS))
    else:
        with jax.numpy_dtype_promotion("standard"):
            expected = soap.run(optax.scale_by_adam(**OPTIONS), grads)[0]
    ref.assert_close(got, expected, 5e-3)


def test_stacks_and_convolutions_are_matrices_by_their_dimension_numbers(monkeypatch):
    """Each matrix is a batch, so the stack is refreshed in parts."""
    for name in "_AT_ONCE_BYTES", "_STACK_BYTES":
        monkeypatch.setattr(rounds, name, 1)
    matrices = soap.gradients((3, 6, 6), 8).astype(np.float32)
    expected = np.stack(
        [soap.updates(matrices[:, i], period=3, beta=0.9, **OPTIONS) for i in range(3)], 1
    )

    def as_leaves(x):
        return {"stack": x[:, :2].transpose(0, 2, 1, 3), "conv": x[:, 2].mT.reshape(8, 6, 3, 2)}

    numbers = {"stack": MuonDimensionNumbers(0, 2), "conv": MuonDimensionNumbers((1, 2), 0)}
    options = {"precondition_frequency": 3, "weight_dimension_numbers": numbers}
    got, _ = soap.run(jaxfused.scale_by_soap(**OPTIONS | options), as_leaves(matrices))
    ref.assert_close(got, as_leaves(np.float32(expected)), 5e-3)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_100000_steps_of_every_kind_leave_the_bases_orthonormal(kernels, precision):
    """A GPU, which is slow to share among the tests' workers, takes every 25th block of 40."""
    tx, start = jaxfused.soap(precision=precision), jnp.zeros((8, 8))
    sizes = jnp.array([1, 0, 1e-30, 1e-18, 1, 1e17, 1e-3, 1])

    def step(carry, i):
        noise = jax.random.normal(jax.random.key(i, impl="rbg"), (8, 8))
        kinds = [noise, noise[:1].T * noise[:1], noise * jnp.float32(noise[0] > 9).at[:3].set(1)]
        kinds += [jnp.eye(8), jnp.ones((8, 8))]
        grad = sizes[i // 2500 % 8] * jnp.stack(kinds)[i // 20000]
        params, state = optax_step(tx)(*carry, grad)
        basis = state[0].sides.columns.basis
        return (params, state), abs(
            jnp.matmul(basis, basis.T, precision="highest") - jnp.eye(8)
        ).sum()

    steps = jnp.arange(100_000).reshape(-1, 40)[:: 25 if kernels.name == "gpu" else 1].ravel()
    with jax.numpy_rank_promotion("allow"):
        last, errors = jax.lax.scan(step, (start, tx.init(start)), steps)
    assert (errors < 1e-4).all() and all(np.isfinite(x).all() for x in jax.tree.leaves(last))


def test_has_the_ports_positional_arguments():
    names = "b1 b2 shampoo_beta eps weight_decay precondition_frequency max_precond_dim precision"
    assert [*inspect.signature(jaxfused.soap).parameters][1:9] == names.split()
    without_decay = names.replace("weight_decay", "").split()
    assert [*inspect.signature(jaxfused.scale_by_soap).parameters][:7] == without_decay
    tx = jaxfused.scale_by_soap(0.9, 0.5, -1, 1e-8, 10, 10000, jax.lax.Precision.HIGHEST)
    state = soap.run(tx, jnp.ones((1, 2, 1)))[1]
    np.testing.assert_allclose(state.sides.rows.statistic, 0.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("b1", 1.0),
        ("b2", -0.1),
        ("shampoo_beta", 1.5),
        ("eps", -1.0),
        ("precondition_frequency", 0),
        ("precondition_frequency", 2.5),
        ("precondition_frequency", float("nan")),
        ("precondition_frequency", None),
        ("max_precond_dim", 0),
        ("max_precond_dim", None),
        ("precision", "float16"),
        ("one_sided", "rows"),
        ("weight_dimension_numbers", "torch"),
        ("implementation", "cuda"),
    ],
)
@pytest.mark.parametrize("make", [jaxfused.soap, jaxfused.scale_by_soap])
def test_a_bad_argument_is_named(make, name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        make(**{name: value})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (jaxfused.adamw(0.1), "`state`.*`soap`"),
        (jaxfused.muon(0.1), "`state`"),
        (jaxfused.soap(one_sided=True), r"`params\['w'\]`.*`one_sided`"),
        (jaxfused.soap(max_precond_dim=1), r"`params\['w'\]`.*`max_precond_dim`"),
    ],
)
def test_a_foreign_state_is_refused(other, message):
    params = {"w": jnp.ones((2, 3))}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfused.soap().update(params, other.init(params), params)


def test_explain_lists_who_takes_each_leaf():
    found = jaxfused.explain(jaxfused.soap(), {"w": jnp.ones((4, 4)), "b": jnp.ones(2048)})
    assert found.groups == {"soap": ("['w']",), "adam": ("['b']",)}
    assert "SOAP takes params['w']" in str(found)


def test_batches_that_take_turns_have_the_papers_numbers(kernels, monkeypatch):
    monkeypatch.setattr(rounds, "_AT_ONCE_BYTES", 1)
    monkeypatch.setattr(cuts, "MOST_WAITING_BYTES", 1)
    params, gradients, expected = soap.problem([(8, 8)] * 3)
    tx = jaxfused.soap(1.0, **soap.OPTIONS | {"precision": "highest"})
    ref.assert_close(kernels.train(tx, params, gradients, launches=9)[0], expected, 5e-3)
