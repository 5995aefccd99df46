"""The demo and the examples."""

import importlib
import re
import runpy

import jax
import jax.numpy as jnp
import optax
import pytest

from tests.support import references as ref
from tests.support.pages import ROOT

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture(scope="module")
def demo():
    return runpy.run_path(str(ROOT / "examples" / "train_gpt.py"))["main"]


def test_the_demo_learns_as_optax_does(demo, capsys):
    demo(["--size", "small", "--steps", "25"])
    lines = capsys.readouterr().out.splitlines()
    assert any("3 x float32, in place" in line for line in lines)
    theirs, ours = ([float(x) for x in line.split()[1:4]] for line in lines[-2:])
    assert ours == pytest.approx(theirs, abs=0.005)
    assert ours[1] < ours[0] - 0.5


def test_the_demo_learns_alike_with_muon_in_each_dtype(demo, capsys):
    demo(["--size", "small", "--steps", "25", "--muon"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["default", "float32", "bfloat16"]
    default, wide, narrow = ([float(x) for x in line.split()[1:4]] for line in lines[-3:])
    assert default == pytest.approx(wide, rel=0.01)
    assert narrow == pytest.approx(wide, rel=0.01)
    assert narrow[1] < narrow[0] - 0.5


def test_a_gpt_learns_alike_in_five_bytes_a_parameter(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples" / "compare_formats.py"))
    training = importlib.import_module("training")
    model = training.GPT(width=64, layers=1, heads=2, dtype="float32", attention="xla")
    tiny = training.Size(model, context=16, batch=8, steps=30, held_out_batches=4, rate=0.01)
    monkeypatch.setitem(training.SIZES, "small", tiny)
    options = ["--size", "small", "--seeds", "1", "--plot", str(tmp_path / "curves.svg")]
    example["main"](["--format", "24 bits, int8 moments", "--rates", "1e-5", "0.01", *options])
    *lines, edge = capsys.readouterr().out.splitlines()
    assert edge.startswith("float32: the best rate, 0.01,")
    assert sum("rate 1e-05" in line for line in lines) == 1  # Only float32 searches.
    wide, narrow = (line[24:].split() for line in lines[-2:])
    assert float(narrow[0]) < 5.3 and float(wide[0]) == 12
    assert float(narrow[1]) == pytest.approx(float(wide[1]), rel=0.01) and float(wide[1]) < 4
    assert (tmp_path / "curves.svg").stat().st_size


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_the_convolutional_network_reads_held_out_digits(kernels, name):
    example = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    assert example["train"](example["OPTIMIZERS"][name]) >= 0.97


def test_the_demo_names_a_file_that_it_cannot_use(demo, capsys, tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    for name, message in ("missing.txt", "cannot read"), ("short.txt", "has 9 bytes"):
        with pytest.raises(SystemExit):
            demo(["--text", str(tmp_path / name)])
        assert message in capsys.readouterr().err


def test_the_float16_example_overflows_and_reaches_the_float32_loss(kernels, capsys):
    runpy.run_path(str(ROOT / "examples" / "float16_training.py"), run_name="__main__")
    found = re.findall(r"loss (\S+) -> (\S+), (\d+) steps skipped", capsys.readouterr().out)
    (before, float32, never), (_, float16, skipped) = (map(float, run) for run in found)
    assert never == 0 < skipped
    assert float32 < before / 5
    assert float16 == pytest.approx(float32, rel=0.05)


def test_the_logged_step_is_two_passes_in_place_with_the_plain_steps_numbers(kernels, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "logged_step.py"))
    example["main"]()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-5:]]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 20

    params, average = (
        dict(zip(("hidden", "out"), ref.draw([(8, 64), (64, 4)], seed=i).values(), strict=True))
        for i in range(2)
    )
    (x,) = ref.draw([(16, 8)]).values()
    args = params, ref.optax_clip_adamw().init(params), average, x
    step = kernels.compile(example["train_step"], *args, donate=(0, 1, 2), launches=2)
    assert [(len(x.reads), x.in_place, x.sums) for x in kernels.launches] == [(1, 0, 1), (5, 4, 2)]
    assert not kernels.not_fused and not kernels.copied_arrays
    kept, _ = step(*jax.tree.map(jnp.copy, args[:3]), x * jnp.inf)
    ref.assert_same_bits(kept, args[:3])
    grads = jax.grad(example["loss"])(params, x)
    new, new_state = ref.with_optax(ref.optax_clip_adamw(1e-2), params, [grads])
    norms = {"gradients": grads, "updates": optax.tree.sub(new, params), "parameters": new}
    expected = (
        (new, new_state, optax.incremental_update(new, average, 0.1)),
        {name: optax.tree.norm(tree) for name, tree in norms.items()},
    )
    ref.assert_close(step(*args), expected, 1e-3)


def test_the_fsdp_example_learns_with_each_device_on_its_share(kernels, capsys):
    runpy.run_path(str(ROOT / "examples" / "fsdp.py"))["main"]()
    printed = capsys.readouterr().out
    assert "82,464 of 82,464 parameters on the kernels: 2 launches, 32.0 bytes" in printed
    assert f" {82_464 // jax.device_count():,}  4 x float32" in printed
    losses = [float(x) for x in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 5
