"""A deadlock comes only by chance, so these tests look for its cause."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxfused
from tests.support.backends import optax_step

OPTIMIZERS = {
    "soap": jaxfused.soap(0.1),
    "muon": jaxfused.muon(0.1, preconditioning="spectral"),
    "normuon": jaxfused.normuon(0.1, preconditioning="spectral"),
}


@pytest.mark.parametrize(("name", "members"), [*((x, ()) for x in OPTIMIZERS), ("soap", (2,))])
def test_lapack_gets_one_matrix_at_a_time(name, members):
    tx, params = OPTIMIZERS[name], [jnp.ones((*members, 8, 8))] * 3
    init, step = (jax.vmap(fn) if members else fn for fn in (tx.init, optax_step(tx)))
    text = jax.jit(step).lower(params, init(params), params).as_text()
    shapes = re.findall(r"custom_call @lapack_.* : \(tensor<([\dx]+)xf32>", text)
    assert shapes and set(shapes) == {"8x8"}
