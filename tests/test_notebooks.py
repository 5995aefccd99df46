"""The notebooks, and what their users do: run a cell again, and build an optimizer again."""

import gc
import json
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import Backend, optax_step
from tests.support.pages import ROOT

FOLDER = ROOT / "notebooks"
FLAX, EQUINOX, OWN = "1_flax_nnx", "2_equinox_mixed_precision", "3_your_own_optimizer"
PDE = "4_solve_a_pde"

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive"),
]


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text())["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def live_arrays():
    gc.collect()
    arrays = jax.live_arrays(jnp.zeros(()).device.platform)
    return len(arrays), sum(x.nbytes for x in arrays)


class Notebook:
    """Runs cells in one namespace, in this process, so that no Jupyter is needed."""

    def __init__(self, name, programs):
        self.sources = ["".join(cell["source"]) for cell in code_cells(name)]
        self.names, self.programs = {"__name__": "__main__"}, programs
        for source in self.sources:
            exec(source, self.names)

    def __getitem__(self, name):
        return self.names[name]

    def run_again(self, text, edited=None):
        """Runs the one cell that holds `text`, with `edited` in its place."""
        (source,) = (source for source in self.sources if text in source)
        exec(source.replace(text, edited or text), self.names)

    def kernels(self, function):
        """The number of kernels in each program of that name that was compiled, in order."""
        paths = sorted(self.programs.glob(f"*_jit_{function}_compile.mlir"))
        return [path.read_text().count("custom_call @mosaic_gpu") for path in paths]

    def curves(self):
        """The values of the lines in the first panel of the figure, once that has been drawn."""
        self["figure"].canvas.draw()
        return [line.get_ydata() for line in self["figure"].axes[0].lines]


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def on_gpu(request):
    return request.param


@pytest.fixture
def run_notebook(tmp_path):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    before = jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield lambda name: Notebook(name, tmp_path)
    jax.config.update("jax_dump_ir_to", before)
    plt.close("all")


def assert_learns_alike(losses, reference):
    """Training magnifies rounding, so the end is compared loosely."""
    chex.assert_tree_all_finite(losses)
    assert losses[-50:].mean() < losses[0] / 10
    assert losses[-50:].mean() == pytest.approx(reference[-50:].mean(), rel=0.5)


def assert_repeats(losses, reference):
    """On a GPU, XLA may choose other matrix products each time it compiles."""
    np.testing.assert_allclose(losses[:20], reference[:20], rtol=5e-3)
    assert_learns_alike(losses, reference)


def assert_no_leak(notebook, text, edited=None):
    """Running a cell again frees the optimizer that it replaces, and leaves no array behind."""
    old, before = weakref.ref(notebook["tx"].update), live_arrays()
    notebook.run_again(text, edited)
    assert live_arrays() == before
    assert old() is None


def test_every_notebook_is_tested_and_has_no_outputs():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == [FLAX, EQUINOX, OWN, PDE]
    for cell in (cell for name in (FLAX, EQUINOX, OWN, PDE) for cell in code_cells(name)):
        assert not cell["outputs"] and cell["execution_count"] is None


def test_the_flax_model_learns_as_with_optax(run_notebook, on_gpu):
    notebook = run_notebook(FLAX)
    theirs, ours = notebook["theirs"], notebook["ours"]
    assert_repeats(ours.losses, theirs.losses)
    np.testing.assert_array_equal(notebook.curves(), [theirs.losses, ours.losses])
    *norms, update = ours.plan.launches  # A large model's norm follows its gradients in parts.
    assert ({launch.in_place for launch in norms}, update.in_place) == ({0}, 3)
    assert (ours.plan.bytes_per_parameter, ours.plan.not_fused) == (32, ())
    assert update.leaves == 6 * notebook["BLOCKS"] + 4
    assert not theirs.plan.launches
    # Nothing compiles after the warm-up.
    assert notebook.kernels("many_steps") == [0, len(ours.plan.launches) * on_gpu]

    assert_no_leak(notebook, "jaxfused.adamw(schedule)", "jaxfused.adamw(lambda n: -schedule(n))")
    assert notebook["ours"].losses[0] == pytest.approx(ours.losses[0], rel=5e-3)
    assert notebook["ours"].losses[50] > 2 * ours.losses[0]


def test_the_equinox_model_learns_alike_in_each_precision(run_notebook, on_gpu):
    notebook = run_notebook(EQUINOX)
    runs = wide, half, small = [notebook[name] for name in ("wide", "half", "small")]
    for run in runs:
        assert_learns_alike(run.losses, wide.losses)
        assert run.plan.launches and not run.plan.not_fused
        assert all(launch.in_place == len(launch.writes) for launch in run.plan.launches)
    np.testing.assert_array_equal(notebook.curves(), [run.losses for run in runs])
    halved = (np.diff(half.scales) < 0).sum()
    assert half.skipped - halved in (0, 1)  # The last step may have been skipped too.
    assert wide.skipped == 0 < half.skipped < 40 and (np.diff(half.scales) > 0).any()
    assert wide.bytes_per_parameter == pytest.approx(12, abs=0.01)
    assert 5 < small.bytes_per_parameter < 5.5
    assert notebook.kernels("train_step") == [len(run.plan.launches) * on_gpu for run in runs]

    assert_no_leak(notebook, "initial=2.0**22, growth_interval=40", "initial=2.0**8")
    assert notebook["half"].skipped == 0 and (notebook["half"].scales == 2**8).all()
    assert_repeats(notebook["half"].losses, wide.losses)


def test_a_users_rule_is_fused_and_can_be_redefined(run_notebook, on_gpu):
    notebook = run_notebook(OWN)
    first, plan = notebook["losses"], notebook["plan"]
    assert_repeats(first["fused"], first["plain"])
    np.testing.assert_array_equal(notebook.curves(), list(first.values()))
    assert [(x.leaves, x.sums) for x in plan.launches] == [
        (2 * notebook["LAYERS"], n) for n in (1, 0)
    ]
    assert not plan.not_fused
    assert notebook.kernels("many_steps") == [0, 2 * on_gpu]
    assert notebook.kernels("train_step") == [0, 2 * on_gpu]

    notebook.run_again("jnp.sqrt(jnp.mean(m * m) + 1e-12)", "(jnp.max(jnp.abs(m)) + 1e-12)")
    assert_no_leak(notebook, "even_momentum(0.01)")
    assert_repeats(notebook["losses"]["fused"], notebook["losses"]["plain"])
    assert notebook["losses"]["fused"][10] != pytest.approx(first["fused"][10], rel=0.05)

    notebook.run_again("jnp.sqrt(jnp.mean(m * m) + 1e-12)")
    assert_no_leak(notebook, "even_momentum(0.01)")
    assert_repeats(notebook["losses"]["fused"], first["fused"])


def test_soap_solves_the_pde_far_more_exactly_than_adam(run_notebook, on_gpu):
    notebook = run_notebook(PDE)
    adam, muon, soap = (errors[-1] for _, errors in notebook["runs"].values())
    assert 2 * soap < adam < 0.5 and muon < 0.5
    for line, run in zip(notebook["figure"].axes[0].lines, notebook["runs"].values(), strict=True):
        np.testing.assert_array_equal(line.get_data(), run)
    assert [count > 0 for count in notebook.kernels("turn")] == [on_gpu] * 3


@pytest.mark.parametrize("jit", [True, False], ids=["donated", "outside jit"])
def test_an_optimizer_that_is_built_again_is_neither_stale_nor_kept(kernels, jit):
    params, (grads,) = ref.problem([(1025,), (3, 5)], steps=1)

    def build_and_step(rate, operation):
        scales = jax.tree.map(lambda p: jnp.full(p.shape, rate, p.dtype), params)

        def rule(grads, _):  # Always of one name and one code object.
            return jax.tree.map(lambda s, g: rate * operation(s, g), scales, grads)

        tx = jaxfused.fuse(optax.stateless(rule), implementation="pallas")
        args = jax.tree.map(jnp.copy, params), tx.init(params), grads
        if jit:
            backend = Backend(kernels.name)  # It keeps the function that it compiled last.
            new, _ = backend.run(optax_step(tx), *args, donate=(0, 1), launches=1)
            assert all(x.is_deleted() for x in args[0].values())
        else:
            new, _ = jaxfused.step(tx, *args[::-1])
        ref.assert_close(new, {k: params[k] + rate * operation(rate, grads[k]) for k in params})
        return list(map(weakref.ref, (rule, tx.update, *scales.values())))

    build_and_step(0.5, jnp.multiply)
    before = live_arrays()
    for case in (0.25, jnp.multiply), (0.25, jnp.subtract), (0.5, jnp.multiply):
        references = build_and_step(*case)
        assert live_arrays() == before
        assert [reference() for reference in references] == [None] * 4
