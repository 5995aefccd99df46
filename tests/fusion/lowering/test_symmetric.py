"""The symmetric product's primitive: when it takes its kernel, and under JAX's transformations."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers

import jaxfused
from jaxfused.fusion import report
from jaxfused.fusion.lowering.symmetric import symmetric_product
from jaxfused.pallas import devices, probe
from jaxfused.pallas.symmetric import TILE, Form
from tests.support import meshes
from tests.support import references as ref
from tests.support.backends import first_step, lower_for_cuda


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(devices, "is_hopper", lambda *_: True)
    monkeypatch.setattr(probe, "product_failure", lambda: None)


def muon_step(**options):
    return first_step(jaxfused.muon(0.1, **{"ns_dtype": "bfloat16", "ns_steps": 1} | options))


def products(step, x):
    """How many take the kernel in the CUDA program."""
    lowered = lower_for_cuda(jax.jit(step), x, x)
    count = report.read(lowered.compiler_ir()).symmetric_products
    assert ("symmetric_product_mosaic" in lowered.as_text()) == (count > 0)
    return count


LARGE = jax.ShapeDtypeStruct((1920, 1984), "float32")  # 120 tiles


@pytest.mark.parametrize(
    ("shape", "options", "count"),
    [
        (LARGE.shape, {}, 2),
        ((4096, 1920), {"ns_steps": 5}, 14),
        ((1792, 1984), {}, 0),
        ((1900, 2001), {}, 2),
        (LARGE.shape, {"ns_dtype": None, "ns_steps": 2}, 6),
        (LARGE.shape, {"ns_dtype": "float32"}, 0),
        (LARGE.shape, {"implementation": "xla"}, 0),
    ],
    ids=str,
)
def test_the_kernel_takes_enough_tiles_of_16_bits(hopper, shape, options, count):
    assert products(muon_step(**options), jax.ShapeDtypeStruct(shape, "float32")) == count


def test_explain_counts_them_and_another_card_takes_xla(hopper, monkeypatch):
    def explained():
        return jaxfused.explain(jaxfused.muon(0.1, ns_steps=1, ns_dtype="bfloat16"), LARGE)

    plan = explained()
    assert plan.symmetric_products == 2
    assert "2 matrix products" in str(plan)
    monkeypatch.setattr(devices, "is_hopper", lambda *_: False)
    assert explained().symmetric_products == 0


@pytest.mark.parametrize("platforms", [("cpu",), ("cpu", "cuda")], ids=str)
def test_a_program_for_another_platform_has_no_kernel(hopper, platforms):
    lowered = jax.jit(muon_step()).trace(LARGE, LARGE)
    with warnings.catch_warnings(action="ignore", category=jaxfused.NotFusedWarning):
        assert "mosaic_gpu" not in lowered.lower(lowering_platforms=platforms).as_text()


@pytest.mark.parametrize(("implementation", "count"), [(None, 2), ("xla", 0)])
def test_a_step_that_misses_the_launches_keeps_this_kernel(hopper, implementation, count):
    muon = jaxfused.muon(0.1, ns_steps=1, ns_dtype="bfloat16", implementation=implementation)
    plan = jaxfused.explain(optax.chain(jaxfused.fuse(muon), optax.scale(0.5)), LARGE)
    assert (plan.launches, plan.symmetric_products) == ((), count)


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
def test_a_symbolic_number_of_layers_is_exported(hopper, few_tiles):
    def stacks(tree):
        return [MuonDimensionNumbers(1, 2), MuonDimensionNumbers()]

    shapes = jax.export.symbolic_shape("layers, 128, 128"), (128, 128)
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    step = jax.jit(lambda x: muon_step(muon_weight_dimension_numbers=stacks)(x, x)[0])
    assert "mosaic_gpu" not in jax.export.export(step, platforms=["cuda"])(types).mlir_module()
    x = list(ref.draw([(3, 128, 128), (128, 128)]).values())
    ref.assert_close(jax.export.export(step, platforms=["cpu"])(types).call(x), step(x), 1e-3)


def test_a_failed_probe_warns(hopper, monkeypatch):
    monkeypatch.setattr(probe, "product_failure", lambda: "a probe launch gave a wrong result")
    with pytest.warns(jaxfused.NotFusedWarning, match="Matrix products .* wrong result"):
        assert products(muon_step(), LARGE) == 0


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("devices", [1, 8])
def test_a_matrix_takes_the_kernel_on_the_device_that_gets_it(hopper, kind, devices):
    mesh = meshes.line(jax.devices("cpu")[:devices], kind)
    assert products(muon_step(), LARGE.update(sharding=NamedSharding(mesh, P("x")))) == 2


def test_a_product_that_xla_may_share_stays_there_and_explain_says_why(hopper):
    def gram(x):
        return symmetric_product(Form.ROWS.value, x, x, jnp.array([1.0, 0, 0]))

    fn = jax.jit(gram, in_shardings=NamedSharding(meshes.line(), P()))
    plan = jaxfused.explain(fn, jax.ShapeDtypeStruct((1, *LARGE.shape), "float16"))
    assert plan.symmetric_products == 0 and "mesh with named axes" in str(plan)


@pytest.mark.parametrize("where", ["auto", "explicit", "shard_map"])
def test_a_mesh_changes_no_bit(kernels, few_tiles, where):
    x = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    step = muon_step()
    expected = kernels.run(step, x, x)[0]
    kind = AxisType.Explicit if where == "explicit" else AxisType.Auto
    mesh = meshes.line(meshes.default_device(), kind)
    if where == "shard_map":
        step = jax.shard_map(
            lambda *args: muon_step()(*args)[:1], mesh=mesh, out_specs=P("x"), in_specs=P("x")
        )
    x = jax.device_put(x, NamedSharding(mesh, P("x")))
    np.testing.assert_array_equal(kernels.run(step, x, x)[0], expected)
    assert kernels.products == 2


def test_vmap_and_derivatives_are_those_of_the_formula(few_tiles):
    def formula(x):
        return 2 * jnp.einsum(Form.ROWS.value, x, x)

    def ours(x):
        return symmetric_product(Form.ROWS.value, x, x, jnp.array([2.0, 0, 0]))

    def transformed(fn):
        mapped = jax.vmap(fn, in_axes=1)
        return jax.jit(lambda x: (mapped(x), jax.grad(lambda x: mapped(x)[1, 0, 2, 3])(x)))

    x = jnp.float16(np.random.default_rng(0).integers(-1, 2, (1, 2, TILE, 64)))  # Sums are exact.
    chex.assert_trees_all_equal(transformed(ours)(x), transformed(formula)(x))
    np.testing.assert_array_equal(ours(x[0]), formula(x[0]))
