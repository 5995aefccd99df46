"""What takes several processes: a `jax.distributed` mesh, and the persistent compilation cache."""

import contextlib
import json
import pathlib
import socket
import subprocess
import sys

import numpy as np

from tests.support import references as ref
from tests.support.meshes import MODES

SCRIPT = pathlib.Path(__file__).with_name("two_processes.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_both_processes_share_the_norm_and_skip_together(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(4, 8, 3)).astype("float32")
    params, first, bad, last = inputs
    bad[-1, -1] = np.inf  # Only the second process holds this row.
    np.save(tmp_path / "inputs.npy", inputs)

    command = [sys.executable, SCRIPT, str(free_port())]
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen([*command, x, tmp_path])) for x in "01"]
        for process in processes:
            stack.callback(process.kill)
        assert [process.wait(timeout=150) for process in processes] == [0, 0]

    results = [dict(np.load(tmp_path / f"{rank}.npz")) for rank in "01"]
    expected, _ = ref.with_optax(ref.optax_clip_adamw(), params, [first, last])
    ref.assert_close(np.concatenate([x["rows"] for x in results]), expected)
    for result in results:
        assert result["skipped"] == 1
        np.testing.assert_allclose(result["norm"], np.linalg.norm(last), rtol=1e-6)


def test_the_cache_hits_in_every_mode_and_never_gives_another_kernel(kernels, tmp_path):
    def hits(*rates):
        command = sys.executable, "-m", "tests.ecosystem.cached_run", tmp_path, kernels.name, *rates
        run = subprocess.run(command, cwd=SCRIPT.parents[2], stdout=subprocess.PIPE, check=True)
        return json.loads(run.stdout.splitlines()[-1])

    hits("0.1")
    # The rate is a constant in the kernel, so two programs of a mode differ in nothing else.
    found = hits("0.1", "0.2")
    assert all(found[mode][0] for mode in MODES)
    # `in_shardings` may give the program that the Auto mesh has just compiled.
    assert not any(found[mode][1] for mode in MODES if mode != "in_shardings")
