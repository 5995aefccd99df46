"""The real kernels at every boundary. Tests elsewhere run on them too, through `backend`."""

import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from jaxfused.internals import mosaic
from jaxfused.pallas import probe
from jaxfused.pallas.multi_tensor import tiling
from tests.support import references as ref
from tests.support.backends import Backend
from tests.support.optimizers import clip_adamw

pytestmark = pytest.mark.gpu

# Vectors, warps, tiles and blocks are all powers of two.
BOUNDARIES = sorted({2**n + d for n in range(2, 17) for d in (-1, 0, 1)} | {3 * 2**14 + 2049})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_sizes_around_every_tile_and_block(dtype):
    with jax.enable_x64(dtype == "float64"):
        params, gradients = ref.problem([(n,) for n in BOUNDARIES], dtype)
        tx = clip_adamw("pallas", rate=0.2, eps=1e-3)
        new, state = Backend("gpu").train(tx, params, gradients, launches=2)
    expected = ref.numpy_adamw(params, gradients, 0.2, 1.0, eps=1e-3)
    ref.assert_close((new, *state[1][0][1:]), expected, ref.TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fresh_outputs_and_sums_take_each_element_once(dtype):
    @jaxfused.fuse_fn(implementation="pallas")
    def fn(xs):
        return [x + 1 for x in xs], [jnp.sum(x.astype("float32")) for x in xs]

    xs = [np.arange(n) % 7 + 1 for n in BOUNDARIES]  # Small integers, so that the sums are exact.
    new, sums = Backend("gpu").run(
        fn, [jnp.asarray(x.astype(jnp.dtype(dtype))) for x in xs], launches=1
    )
    assert [float(total) for total in sums] == [x.sum() for x in xs]
    for got, x in zip(new, xs, strict=True):
        np.testing.assert_array_equal(np.asarray(got).astype(int), x + 1)


ADAM_LEAVES = tiling.MAX_BUFFERS // 4  # parameter, gradient and two moments


@pytest.mark.parametrize(
    ("leaves", "launches"),
    [
        (ADAM_LEAVES - 1, 2),
        (ADAM_LEAVES, 2),
        (ADAM_LEAVES + 1, 3),
        (tiling.MAX_BUFFERS, 5),
        (tiling.MAX_BUFFERS + 1, 7),
    ],
)
def test_numbers_of_leaves_around_a_launch(leaves, launches):
    params, gradients = ref.problem(
        [(1 + i % 3, 1, 2, 400 + i % 2) for i in range(leaves)], steps=2
    )
    new, state = Backend("gpu").train(clip_adamw("pallas"), params, gradients, launches=launches)
    ref.assert_close((new, *state[1][0][1:]), ref.numpy_adamw(params, gradients, 0.1, 1.0))


def test_a_leaf_past_2_to_the_31_elements():
    shape = 32769, 65537  # Two axes, so that the test itself can index it with int32.
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    tx, backend = jaxfused.adam(0.25, implementation="pallas"), Backend("gpu")
    params = jnp.ones(shape, "bfloat16")
    grads = jnp.ones(shape, "bfloat16").at[-1, -1].set(-(2.0**17))
    norm = backend.run(
        lambda g: jaxfused.global_norm(g, implementation="pallas"), grads, launches=1
    )
    np.testing.assert_allclose(norm, (shape[0] * shape[1] + 2.0**34) ** 0.5, rtol=1e-5)
    new, _ = backend.train(tx, params, [grads], launches=1)
    assert [float(new[i, j]) for i, j in [(0, 0), (16384, 32768), (-1, -2), (-1, -1)]] == [
        0.75,
        0.75,
        0.75,
        1.25,
    ]
    assert jax.jit(lambda x: (x != 0.75).sum(1).sum())(new) == 1


def test_a_second_run_has_the_same_bits():
    params, gradients = ref.problem(
        [(2000, 1001), (777,), (300, 999)], ["float32"] * 2 + ["bfloat16"]
    )
    first, second = (
        Backend("gpu").train(clip_adamw("pallas"), params, gradients) for _ in range(2)
    )
    ref.assert_same_bits(first, second)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX 0.10 exports no kernel")
def test_a_kernel_compiles_ahead_unless_it_is_exported(monkeypatch):
    assert probe.failure() is None  # Its own kernel is not to be counted.
    jobs, start = [], mosaic.compile_ahead
    monkeypatch.setattr(mosaic, "compile_ahead", lambda *args: jobs.append(start(*args)))
    step = jax.jit(jaxfused.fuse_fn(lambda x: x + 1, implementation="pallas"))
    x = jax.ShapeDtypeStruct((54_321,), "float32")  # No other test has lowered this size.
    jax.export.export(step)(x)
    assert not jobs
    step.lower(x)
    assert [job.exception() for job in jobs] == [None]


@pytest.fixture
def memcheck(request):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")

    def run(*args):
        flags = "--tool=memcheck", "--report-api-errors=no", "--target-processes=application-only"
        command = ["compute-sanitizer", *flags, sys.executable]
        # The other allocators hand out parts of larger blocks, in which memcheck sees no overrun.
        environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
        options = {"env": environment, "cwd": request.config.rootpath, "text": True}
        return subprocess.run([*command, *args], capture_output=True, timeout=300, **options).stdout

    return run


def test_memcheck_is_clean(memcheck):
    output = memcheck("-m", "pytest", __file__, "-q", "-k", "sizes_around or fresh_outputs")
    assert "6 passed" in output, output[-3000:]
    assert "ERROR SUMMARY: 0 errors" in output, output[-3000:]


# Only the launches run on the GPU, since memcheck makes every compilation slow. The first leaf is
# long enough to fetch ahead, and each ends in a ragged tile.
GROUPS = """
import jax, numpy, optax
from tests.support.backends import Backend, optax_step
from tests.support.formats import smallest
tx = smallest(optax.sgd(0.5, momentum=0.5), implementation="pallas")
params = [numpy.ones(shape, jax.numpy.bfloat16) for shape in [(3301, 160), (1027, 4)]]
with jax.default_device(jax.devices("cpu")[0]):
    state = jax.device_get(tx.init(params))
for donate in (), (0, 1):
    args = jax.device_put((params, state, params))
    new, _ = Backend("gpu").run(optax_step(tx), *args, launches=2, donate=donate)
    print("halved", all((x == 0.5).all() for x in jax.device_get(new)))
"""


def test_memcheck_is_clean_for_groups(memcheck):
    output = memcheck("-c", GROUPS)
    assert output.count("halved True") == 2, output[-3000:]
    assert "ERROR SUMMARY: 0 errors" in output, output[-3000:]


def test_memcheck_is_clean_along_axes(memcheck):
    tests = "tests/pallas/multi_tensor/test_strips.py"
    output = memcheck("-m", "pytest", tests, "-q", "-m", "gpu", "-k", "every_edge and float32")
    assert "4 passed" in output, output[-3000:]
    assert "ERROR SUMMARY: 0 errors" in output, output[-3000:]


@pytest.mark.usefixtures("few_tiles")
def test_memcheck_is_clean_for_symmetric_products(memcheck):
    tests, chosen = "tests/pallas/symmetric/test_kernel.py", "every_element and not full_card"
    output = memcheck("-m", "pytest", tests, "-q", "-m", "gpu", "-k", chosen)
    assert "9 passed" in output, output[-3000:]
    assert "ERROR SUMMARY: 0 errors" in output, output[-3000:]


ONE_ELEMENT_TOO_FAR = """
import jax, jaxfused
from jaxfused.pallas import probe
from jaxfused.pallas.multi_tensor import runs
assert probe.failure() is None
runs.last_count = lambda size, tiling, right=runs.last_count: right(size, tiling) + 1
print(jaxfused.fuse_fn(lambda x: x + 1, implementation="pallas")(jax.numpy.ones(1025)))
"""


def test_memcheck_would_see_an_overrun(memcheck):
    assert "Invalid __global__ read" in memcheck("-c", ONE_ELEMENT_TOO_FAR)
