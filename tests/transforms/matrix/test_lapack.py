"""A deadlock comes only by chance, so these tests look for its cause."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxfused

OPTIMIZERS = {
    "soap": jaxfused.soap(0.1),
    "muon": jaxfused.muon(0.1, preconditioning="spectral"),
    "normuon": jaxfused.normuon(0.1, preconditioning="spectral"),
}


@pytest.mark.parametrize("members", [0, 2], ids=["plain", "vmap"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lapack_gets_one_matrix_at_a_time(name, members):
    tx, params = OPTIMIZERS[name], [jnp.ones((members, 8, 8)[not members :])] * 3

    def step(params):
        return jaxfused.step(tx, params, tx.init(params), params)

    text = jax.jit(jax.vmap(step) if members else step).lower(params).as_text()
    shapes = re.findall(r"custom_call @lapack_.* : \(tensor<([\dx]+)xf32>", text)
    assert shapes and set(shapes) == {"8x8"}
