"""examples/time_to_loss.py, and the modules that it shares with examples/compare_formats.py."""

import dataclasses
import functools
import importlib
import json
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support.pages import ROOT

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture
def example(monkeypatch):
    """The modules, with a tiny model as the small one."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = "rotary_gpt", "training", "study", "time_to_loss"
    found = types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    model = found.rotary_gpt.GPT(width=32, layers=1, heads=2, dtype="float32", attention="xla")
    found.size = found.training.Size(model, 16, batch=8, steps=40, held_out_batches=4, rate=0.01)
    monkeypatch.setitem(found.training.SIZES, "small", found.size)
    found.main = lambda *args: found.time_to_loss.main(["--size", "small", *map(str, args)])
    return found


@pytest.mark.parametrize(
    ("target", "expected"),
    [(5.0, 1.0), (4.0, 1.0), (3.5, 1.5), (2.0, 3.0), (1.5, 7.0), (1.0, 8.0), (0.9, None)],
)
def test_the_seconds_are_those_of_the_first_crossing(example, target, expected):
    run = {"training_s": [1.0, 3.0, 4.0, 8.0, 9.0], "held_out": [4.0, 2.0, 3.0, 1.0, math.nan]}
    assert example.time_to_loss.seconds_to(target, run) == expected


@pytest.mark.parametrize(
    ("losses", "best", "tried"),
    [
        ([9, 8, 7, 6, 7, 8, 9], 3, {2, 3, 4}),
        ([9, 8, 7, 6, 5, 6, 7], 4, {2, 3, 4, 5}),
        ([9, 8, 7, 6, 5, 4, 3], 6, {2, 3, 4, 5, 6}),
        ([5, 4, *[math.nan] * 5], 1, {0, 1, 2, 3, 4}),
    ],
)
def test_the_search_stops_between_worse_rates_or_at_the_edge(example, losses, best, tried):
    seen = set()

    def loss(rate):
        seen.add(rate)
        return example.study.final_loss({"held_out": [losses[rate]]})

    assert example.study.best_rate(range(7), loss) == best
    assert seen == tried


def test_a_saved_report_gives_its_table_and_plot(example, capsys, tmp_path):
    def run(rate, seed, last, seconds):
        return {"rate": rate, "seed": seed, "held_out": [3.0, last], "training_s": [1.0, seconds]}

    def result(rate, *runs):
        return {"rate": rate, "grid": [0.1, 0.2, 0.4], "runs": runs}

    contestants = {
        "optax adamw": result(0.2, run(0.1, 0, 9, 9), run(0.2, 0, 1.9, 2.1), run(0.2, 1, 2.1, 2.3)),
        "muon": result(0.4, run(0.4, 0, 1.0, 2.0), run(0.4, 1, 2.0, 3.0)),
        "soap": {"runs": [run(0.2, 0, 1.0, 2.0)]},  # Its search was cut off.
    }
    report = {
        "baseline": "optax adamw",
        "device": "abacus",
        "parameters": 5,
        "size": {"steps": 100, "batch": 1, "context": 1},
        "text": {"name": "a poem", "bytes": 100, "passes": 1},
        "evaluated_steps": [50, 100],
        "contestants": contestants,
    }
    (path := tmp_path / "report.json").write_text(json.dumps(report))

    def shown(*options):
        example.main("--show", "--json", path, *options)
        return [" ".join(x.split()) for x in capsys.readouterr().out.splitlines()[-4:]]

    assert shown("--plot", tmp_path / "curves.svg") == [
        "rate seeds held out spread ms a step seconds to 2.0400",
        "optax adamw 0.2 2 2.0000 10.00% 22.00 not reached in 1 of 2",
        "muon 0.4 2 1.5000 66.67% 25.00 2.20 (1.48 to 2.92)",
        "muon: the best rate, 0.4, is at the edge of --rates.",
    ]
    assert "seconds of training on abacus" in (tmp_path / "curves.svg").read_text()
    assert shown("--target", 2.5)[2].endswith("1.62 (1.25 to 2.00)")


def test_both_libraries_learn_alike_and_a_cut_off_study_resumes(example, capsys, tmp_path):
    path = tmp_path / "report.json"
    options = "--json", path, "--rates", 1e-5, 0.01, "--seeds", 2
    example.main(*options, "--optimizer", "optax muon")
    before = json.loads(path.read_text())["contestants"]
    example.main(*options, "--optimizer", "adamw", "--optimizer", "muon", "--resume")
    report = json.loads(path.read_text())
    results = report["contestants"]
    assert {name: results[name] for name in before} == before
    assert report["text"]["bytes"] > 5e6
    assert report["evaluated_steps"] == list(range(2, 41, 2))
    for result in results.values():
        assert [(x["rate"], x["seed"]) for x in result["runs"]] == [(1e-5, 0), (0.01, 0), (0.01, 1)]
    curves = {name: np.array([x["held_out"] for x in results[name]["runs"]]) for name in results}
    for name in "adamw", "muon":
        np.testing.assert_allclose(curves[name], curves[f"optax {name}"], rtol=1e-3)
        slow, first, second = curves[name][:, -1]
        assert slow > 5 and first < 4 and second < 4 and first != second
    assert not np.allclose(curves["adamw"], curves["muon"], rtol=1e-2)

    with pytest.raises(SystemExit):
        example.main(*options, "--resume", "--steps", 20)
    assert "has the size" in capsys.readouterr().err
    assert json.loads(path.read_text()) == report


@pytest.mark.parametrize("name", ["adamw", "muon", "normuon", "soap"])
def test_our_steps_reach_the_kernels_with_the_layers_matrices_apart(example, emulated, name):
    size, contestant = example.size, example.time_to_loss.OPTIMIZERS[name]
    params = jax.eval_shape(size.model.init, jax.random.key(0))
    state = jax.eval_shape(functools.partial(example.training.start, size, contestant), params)
    step = jax.jit(functools.partial(example.training.train_step, size, contestant))
    found = jaxfused.explain(step, state, np.zeros((40, 8, 17), np.uint8), np.float32(0.01))
    count = optax.tree.size(params)
    assert f"{count:,} of {count:,} parameters on the kernels" in str(found)
    matrices = {x for group, paths in found.groups.items() if group != "adam" for x in paths}
    expected = {f"['matrices']['{x}']" for x in params["matrices"]}
    assert matrices == (set() if name == "adamw" else expected)


def test_the_model_cannot_see_the_byte_that_it_predicts(example):
    model = example.size.model
    tokens = np.tile(np.arange(16), (2, 1))
    tokens[1, 9] = 200
    logits = jax.jit(lambda key: model.logits(model.init(key), tokens))(jax.random.key(0))
    changed = jnp.abs(logits[0] - logits[1]).max(-1) > 1e-5
    assert changed.tolist() == [False] * 9 + [True] * 7


@pytest.mark.parametrize(("windows", "uses"), [(1000, 1), (112, 4)])
def test_seeds_share_their_windows_and_none_is_held_out(example, windows, uses):
    size = dataclasses.replace(example.size, context=1)
    text = example.training.Text(np.arange(windows, dtype=np.uint16).tobytes(), size)
    held_out, first, second = (
        np.asarray(x).view(np.uint16).ravel() for x in (text.held_out, *map(text.batches, (0, 1)))
    )
    assert len(set(held_out)) == 32 and np.ptp(held_out) > windows / 2
    assert not set(held_out) & set(first)
    assert set(np.unique_counts(first).counts) == {uses}
    assert sorted(first) == sorted(second) and list(first) != list(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text missing", "cannot read missing"),
        ("--text empty", "empty has 0 bytes"),
        ("--text short", "has 1,903 bytes, and 1,904 are needed"),
        ("--steps 0", "--steps must be at least 10, but is 0"),
        ("--seeds 0", "--seeds must be at least 1, but is 0"),
        ("--rates 0.1 nan", "--rates must be positive"),
        ("--target -1", "--target must be positive"),
        ("--resume", "need --json"),
        ("--json missing/report.json", "a folder that exists"),
        ("--plot curves.txt", "must end in .png"),
        ("--resume --json missing", "cannot read missing"),
        ("--show --json short", "is not JSON"),
        ("--show --json formats", "not written by this command"),
        ("--show --json begun", "no search in begun is finished"),
    ],
)
def test_bad_input_is_named(example, capsys, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    files = {
        "empty": "",
        "short": "x" * 1903,
        "formats": '{"baseline": "float32"}',
        "begun": '{"baseline": "optax adamw", "contestants": {}}',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit):
        example.main(*options.split())
    assert message in capsys.readouterr().err
