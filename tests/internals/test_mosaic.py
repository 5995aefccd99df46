"""A program's kernels do not depend on the process that lowers them."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.pages import ROOT

STEP = """
import hashlib, sys, threading
import jax, optax, jaxfused

def jitted(shape):
    tx = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.muon(0.1, ns_steps=1))
    x = jax.ShapeDtypeStruct(shape, "bfloat16")

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step).trace(x, jax.eval_shape(tx.init, x), x)
"""

KEY = """
import numpy
from jax._src import cache_key
from jax.extend import backend
from jaxfused.pallas import devices, probe

devices.is_hopper, probe.product_failure = lambda *_: True, lambda: None
for side in sys.argv[1:]:
    lowered = jitted((int(side),) * 2).lower(lowering_platforms=("cuda",))
text, options = lowered.as_text(), backend.get_compile_options(1, 1)
assert "multi_tensor" in text and "symmetric_product_mosaic" in text
print(jaxfused.__file__)
print(hashlib.sha256(text.encode()).hexdigest(), ".py" in text)
cpus = numpy.array(jax.devices())
print(cache_key.get(lowered.compiler_ir(), cpus, options, backend.get_backend()))
"""

LATE = """
def late():
    threading.main_thread().join()
    print(jitted((8, 8)).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu"))

threading.Thread(target=late).start()
"""


def run(code, *args, cwd=ROOT, **variables):
    # CI sets a limit that would hide every path.
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_TRACEBACK_IN_LOCATIONS_LIMIT"}
    command = sys.executable, "-c", STEP + code, *args
    return subprocess.check_output(command, cwd=cwd, env=inherited | variables, text=True)


def test_text_and_cache_key_are_the_same_from_another_folder_and_after_other_programs(tmp_path):
    shutil.copytree(ROOT / "jaxfused", tmp_path / "jaxfused")
    here = run(KEY, "1920", JAX_PLATFORMS="cpu").splitlines()
    there = run(KEY, "2048", "1920", cwd=tmp_path, JAX_PLATFORMS="cpu").splitlines()
    assert here[0].startswith(str(ROOT)) and there[0].startswith(str(tmp_path))
    assert here[1:] == there[1:] and here[1].endswith("False")


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_thread_that_outlives_the_main_one_lowers_and_probes(platform):
    assert int(run(LATE, JAX_PLATFORMS=platform)) >= 2
