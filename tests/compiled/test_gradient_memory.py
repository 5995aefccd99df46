"""With unrolled layers and no clip, a layer is updated while the backward pass goes on."""

import dataclasses
import functools
import re

import jax
import optax
import pytest
from jax import lax

import jaxfused
from jaxfused.bench import llama, memory, workloads
from tests.support.compile_only import compile_for, placed

MODEL = llama.Llama(layers=8, vocabulary=1024, tokens=64)  # Its gradients take 977 MB.
# Five arrays like this embedding, which Adan writes in place, outweigh the layers' gradients.
LARGE_EMBEDDING = llama.Llama(layers=5, vocabulary=48_000, tokens=64)

# The product for the embedding's gradient is best put after the loop with few tokens, else before.
SCANNED = [llama.Llama(8, tokens=n, texts=2, dtype="float32", scanned=True) for n in (128, 2048)]


def lower(devices, library, name, how, model=MODEL):
    tx = memory.OPTIMIZERS[name](workloads.LIBRARIES[library])
    step = functools.partial(llama.step, tx)

    def logged(carry, tokens):
        grads = jax.grad(jax.jit(llama.loss))(carry[0], tokens)
        updates, state = tx.update(grads, carry[1], carry[0])
        norm = (optax.tree.norm if library == "optax" else jaxfused.global_norm)(grads)
        return (optax.apply_updates(carry[0], updates), state), norm

    def looped(carry, tokens):
        return lax.scan(lambda carry, _: step(carry, tokens), carry, length=2)

    fn = {"plain": step, "logged": logged, "looped": looped}[how]
    return jax.jit(fn, donate_argnums=0).lower(*placed(model.types(tx), devices))


@pytest.mark.parametrize(
    ("name", "how", "room_mb"),
    [
        ("sgd", "logged", 300),
        ("adamw", "looped", 300),
        ("lamb", "plain", 300),
        ("muon", "plain", 400),  # A batch of matrices, with no activations to hide behind.
    ],
)
def test_temporary_memory_is_near_optaxs(name, how, room_mb):
    ours, theirs = (compile_for("sm_90", lower, x, name, how) for x in ("jaxfused", "optax"))
    assert ours.kernels and not ours.warnings
    assert ours.temporary_bytes < theirs.temporary_bytes + room_mb * 1e6


def test_a_large_embedding_hides_no_gradients_and_no_matrix_is_copied():
    ours, theirs = (
        compile_for("sm_90", lower, x, "adan", "plain", LARGE_EMBEDDING)
        for x in ("jaxfused", "optax")
    )
    assert ours.kernels and not ours.warnings
    assert ours.temporary_bytes < theirs.temporary_bytes + 300e6
    assert not re.findall(r"\[\d+,\d+\]\S* copy\(", ours.text)


@pytest.mark.parametrize("model", SCANNED, ids=["few tokens", "many tokens"])
def test_scanned_layers_and_a_tied_embedding_need_optaxs_memory(model):
    ours, theirs = (
        compile_for("sm_90", lower, x, "adamw", "plain", model) for x in ("jaxfused", "optax")
    )
    assert ours.kernels and not ours.warnings
    assert ours.temporary_bytes < theirs.temporary_bytes + 1e6


def lower_in_backward(devices, model, name):
    tx = {
        "clip": workloads.clip_adamw(optax),
        "formats": jaxfused.stochastic_rounding(jaxfused.compact(jaxfused.adamw(1e-4))),
    }[name]
    step = jaxfused.fuse_fn(functools.partial(llama.step, tx), in_backward=True)
    return jax.jit(step, donate_argnums=0).lower(*placed(model.types(tx), devices))


@pytest.mark.parametrize("name", ["clip", "formats"])
def test_in_backward_holds_under_half_of_the_gradients_and_copies_no_stack(name):
    model = dataclasses.replace(MODEL, scanned=True)
    compiled = compile_for("sm_90", lower_in_backward, model, name)
    assert compiled.kernels and not compiled.warnings
    assert compiled.temporary_bytes < 977e6 / 2
    assert not re.findall(r"\[8,\d{3,},\d{3,}\]\S* copy\(", compiled.text)


def test_two_passes_over_unrolled_layers_hold_one_large_gradient_and_copy_no_weight():
    compiled = compile_for("sm_90", lower_in_backward, llama.Llama(layers=8), "clip")
    assert compiled.kernels and not compiled.warnings
    # The embedding's gradient takes 131 MB, the logits and theirs 33, and each layer about 33.
    # JAX 0.11 plans 386 MB and JAX 0.12 470, so a second large gradient would exceed this on both.
    assert compiled.temporary_bytes < 500e6
    assert not re.findall(r"\[\d+,\d+\]\S* copy\(", compiled.text)
