import dataclasses
import importlib.machinery
import json
import math
import os
import subprocess
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from jaxfused.bench import __main__ as bench
from jaxfused.bench import (
    cases,
    compiling,
    formats,
    llama,
    measuring,
    memory,
    models,
    moves,
    perceptrons,
    timing,
    torch_peer,
    trees,
    workers,
    workloads,
)
from tests.support import compile_only
from tests.support.pages import ROOT

pytestmark = pytest.mark.usefixtures("standard_promotion")


def measured(case):
    """In this process, which has the test's settings. Contestants that disagree raise."""
    steps = measuring.round_steps(case, 5)
    programs = measuring.compile_case(case, steps, 1)
    return measuring.set_up(case, programs, steps, timing.Rounds(2, 0.001))()


@pytest.mark.parametrize(
    ("tree", "leaves", "parameters"),
    [
        (trees.gpt2, 148, 124_439_808),
        (trees.gpt2_stacked, 16, 124_439_808),
        (trees.resnet50, 161, 25_557_032),
        (trees.lora, 448, 41_943_040),
        (trees.llama, 146, 1_235_814_400),
        (trees.llama_stacked, 11, 1_235_814_400),
        (trees.gpt2_matrices, 48, 12 * 12 * 768**2),
        (trees.llama_matrices, 112, 1_235_814_400 - (128_256 + 33) * 2048),
    ],
)
def test_the_trees_have_their_architectures_sizes(tree, leaves, parameters):
    assert (len(tree()), sum(map(math.prod, tree()))) == (leaves, parameters)


@pytest.mark.parametrize("name", ["gpt2", "resnet50"])
def test_the_models_have_the_trees_shapes(name):
    model, inputs, _ = getattr(models, name)()
    params = jax.eval_shape(model.init, jax.random.key(0), inputs)["params"]
    assert sorted(x.shape for x in jax.tree.leaves(params)) == sorted(getattr(trees, name)())


def test_drawn_variables_have_the_means_and_spreads_of_flaxs_own():
    pairs = [
        (models.GPT2(500, 64, 1), jnp.zeros((1, 4), int)),
        (models.ResNet50(((32, 1),)), jnp.zeros((1, 8, 8, 3))),
    ]
    for model, inputs in pairs:
        drawn, own = models.draw(model, inputs), jax.jit(model.init)(trees.key(0), inputs)
        assert jax.tree.structure(drawn) == jax.tree.structure(own)
        for x, y in zip(*map(jax.tree.leaves, (drawn, jax.device_get(own))), strict=True):
            assert x.dtype == y.dtype
            assert x.mean() == pytest.approx(y.mean(), abs=0.2 * float(y.std()))
            assert x.std() == pytest.approx(y.std(), rel=0.1)


def test_the_others_of_a_whole_step_compile_after_the_first_and_an_error_is_raised():
    events, lowered = [], threading.Event()

    def first():
        assert lowered.wait(60)
        time.sleep(0.1)
        events.append("first")

    def lower(steps):
        yield "optax", types.SimpleNamespace(compile=first)
        yield "jaxfused", types.SimpleNamespace(compile=lambda: events.append("second"))
        yield "broken", types.SimpleNamespace(compile=lambda: 1 / 0)
        lowered.set()

    with pytest.raises(ZeroDivisionError):
        measuring.compile_case(types.SimpleNamespace(has_model=True, lower=lower), 1, 3)
    assert events == ["first", "second"]


def test_with_one_job_nothing_is_lowered_while_a_compile_is_timed():
    done = []

    def lower(steps):
        yield "optax", types.SimpleNamespace(compile=lambda: done.append(time.sleep(0.1)))
        assert done

    case = types.SimpleNamespace(has_model=False, lower=lower)
    assert list(measuring.compile_case(case, 1, 1)) == ["optax"]


def test_lowering_a_kernel_sets_no_variable_of_the_environment_while_others_compile():
    code = """
import os, types, jax
from jaxfused.bench import cases, measuring

def lower(steps):
    before, step = dict(os.environ), cases.CASES["mlp"].workload.steps()["jaxfused"]
    params = [jax.numpy.ones((64, 80))]
    traced = jax.jit(step.run).trace(step.init(params), params)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert os.environ == before
    return ()

measuring.compile_case(types.SimpleNamespace(lower=lower), 1, 2)
"""
    fresh = {name: x for name, x in os.environ.items() if not name.startswith("MOSAIC_GPU")}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=fresh, check=True)


def test_torch_is_imported_only_once_all_is_compiled(monkeypatch):
    events = []
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(timing.Program, "compile", lambda _: events.append("compile"))
    monkeypatch.setattr(torch_peer, "version", lambda: events.append("import"))
    case = cases.TreeCase(lambda: [(4,)], workloads.MORE["sgd"])
    monkeypatch.setitem(cases.CASES, "small", case)
    measuring.prepare_case("small", measuring.Settings(1, timing.Rounds(1, 0.1), 2), "cache", None)
    assert events == ["compile", "compile", "import"]


def test_the_command_prints_each_case_and_writes_it_as_json(tmp_path):
    path, names = tmp_path / "out.json", ["mlp", "train-mlp-sgd"]
    command = [sys.executable, "-m", "jaxfused.bench", *names, "--steps=5", f"--json={path}"]
    printed = subprocess.check_output([*command, "--rounds=2", "--jobs=2"], cwd=ROOT, text=True)
    report = json.loads(path.read_text())
    assert sorted(report["cases"]) == names
    assert [report[x] for x in ("steps", "rounds", "jobs", "failed")] == [5, 2, 2, {}]
    mlp = report["cases"]["mlp"]
    assert mlp["floor_ms"] == pytest.approx(32 * 10_306 / report["bandwidth_bytes_per_s"] * 1e3)
    assert mlp["contestants"].keys() - {"torch"} == {"jaxfused", *workloads.OPTAX_SETUPS}
    for case in report["cases"].values():
        for result in map(case["contestants"].get, ("optax", "jaxfused")):
            assert 0 < result["min_ms"] <= result["median_ms"] <= result["max_ms"]
            assert result["compile_s"] is None
            assert f"{result['median_ms']:.3f}" in printed


def test_ratios_are_to_plain_optax_and_its_best_and_outlast_a_failed_case(
    monkeypatch, tmp_path, capsys
):
    unknown = {"min_ms": 1, "max_ms": 1, "compile_s": None, "temporary_bytes": None}
    medians = {"optax": 12, "jaxfused": 2, "flatten": 6, "flatten-concurrent": 8, "torch": 4}
    lora = {"contestants": {who: unknown | {"median_ms": x} for who, x in medians.items()}}

    def take_turns(tasks, jobs, record):
        card = {"device": "H200", "versions": {}, "bandwidth_bytes_per_s": 4e12}
        for name, result in zip(tasks, [card, workers.Failure("no memory"), lora], strict=True):
            record(name, result)

    monkeypatch.setattr(workers, "take_turns", take_turns)
    with pytest.raises(SystemExit, match=r"failed: llama\.$"):
        bench.main(["llama", "lora", "--json", str(tmp_path / "out.json")])
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["cases"], report["failed"]) == ({"lora": lora}, {"llama": "no memory"})
    (ours,) = (x.split() for x in capsys.readouterr().out.splitlines() if "jaxfused" in x)
    assert ours[4:6] == ["6.00x", "3.00x"]


def test_plain_optax_is_timed_before_anything_with_streams_of_its_own_exists(monkeypatch):
    events, race = [], timing.race

    def noted_race(heat, *counts):
        events.append(list(heat))
        return race(heat, *counts)

    def enter_torch(peer, params, grads, steps):
        events.append("torch starts")
        step = workloads.CLIP_ADAMW.steps()["optax"]
        return timing.calling(jax.jit(step.run), steps, step.init(params), (grads,), lambda x: x[0])

    monkeypatch.setattr(timing, "race", noted_race)
    monkeypatch.setattr(torch_peer, "version", lambda: "2")
    monkeypatch.setattr(torch_peer, "enter", enter_torch)
    measured(dataclasses.replace(cases.CASES["lora"], shapes=lambda: [(8, 4), (4,)]))
    first, second = ["optax", "flatten", "jaxfused"], ["flatten-concurrent"]
    assert events == [first, second, "torch starts", ["torch"]]


def test_torch_steps_as_optax_does_with_all_its_arrays_in_jaxs_memory(monkeypatch):
    torch = pytest.importorskip("torch")
    case, lent, from_dlpack = cases.TreeCase(trees.mlp), [], torch.from_dlpack
    monkeypatch.setattr(torch, "from_dlpack", lambda x: lent.append(x) or from_dlpack(x))
    peer = case.workload.torch._replace(options=case.workload.torch.options | {"capturable": False})
    _, optimizer = torch_peer.start(peer, case.draw(0), case.draw(1))
    init, run, *_ = case.workload.steps()["optax"]
    expected, _ = run(init(case.draw(0)), case.draw(1))
    addresses = set()
    for (x, state), wanted in zip(optimizer.state.items(), expected, strict=True):
        assert jnp.allclose(x.detach().numpy(), wanted, rtol=0, atol=1e-8)
        addresses |= {y.data_ptr() for y in (x, x.grad, state["exp_avg"], state["exp_avg_sq"])}
    assert addresses == {x.unsafe_buffer_pointer() for x in lent}
    assert len(addresses) == 4 * len(expected)


def test_rounds_are_longer_with_many_leaves_and_at_the_power_limit(monkeypatch):
    seconds = []
    monkeypatch.setattr(timing, "race", lambda *args: seconds.append(args[-1].seconds) or {})
    monkeypatch.setattr(measuring, "_checked", lambda *_: iter([({}, {})]))
    monkeypatch.setattr(formats.FormatCase, "facts", lambda *_: {})
    for name in ("gpt2", "lora", "muon-gpt2", "llama-24-int8", "llama-32-float32", "train-gpt2"):
        measuring.set_up(cases.CASES[name], {}, 1, timing.Rounds(3, 0.1))()
    assert seconds == pytest.approx([0.1, 0.4, 0.5, 1.0, 0.1, 0.1])


def test_a_train_step_by_calls_has_its_moves_counted(monkeypatch):
    tokens = jnp.arange(16).reshape(2, 8)
    monkeypatch.setattr(models, "gpt2", lambda: (models.GPT2(17, 64, 1), tokens, tokens + 1))
    monkeypatch.setattr(moves, "count", lambda _, sizes: {"f32 copy": min(sizes - {64, 192, 256})})
    names = "optax", "jaxfused", "fuse_fn", "flatten"
    found = measured(cases.TrainCase("gpt2", loop=False, contestants=names))
    assert found["moves"] == {x: {"f32 copy": 17 * 64} for x in names}


WORKLOADS = workloads.MORE | {"unitwise": workloads.UNITWISE}


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_agrees_with_optax_and_has_the_floor_that_it_states(
    name, emulated, monkeypatch
):
    monkeypatch.setattr(workloads, "_MAX_NORM", 0.01)  # This tree is then clipped, as GPT-2's is.
    case = cases.TreeCase(
        lambda: [(130, 140)] + [(50,)] * (name not in ("adafactor", "sm3")), WORKLOADS[name]
    )
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in case.shapes()]
    ours = case.workload.steps()["jaxfused"]
    carry = jax.eval_shape(ours.init, params)
    plan = jaxfused.explain(jax.jit(ours.run, donate_argnums=0), carry, params)
    assert sum(x.bytes_moved for x in plan.launches) == case.facts({})["floor_bytes"]
    assert all(x.in_place == len(x.writes) for x in plan.launches)
    assert "jaxfused" in measured(case)["contestants"]


@pytest.mark.parametrize(
    "name",
    [
        x
        for x in cases.CASES
        if x.startswith(("mesh-", "missed-", "muon-gpt2", "normuon-gpt2", "seeds", "llama-logged"))
        or x == "gpt2-not-donated"
    ],
)
def test_each_other_kind_of_step_agrees_with_optax(name):
    case = dataclasses.replace(cases.CASES[name], shapes=lambda: [(40, 50)] * 3)
    assert "jaxfused" in measured(case)["contestants"]


@pytest.mark.parametrize("name", ["mlp-sgd", "mlp-8-seeds", "nnx", "equinox"])
def test_each_perceptron_learns_as_with_optax(name, monkeypatch):
    monkeypatch.setattr(perceptrons, "DEEP", (8, 16, 8))
    monkeypatch.setattr(workloads, "_RATE", 0.01)
    case = cases.CASES[f"train-{name}"]
    programs = measuring.compile_case(case, 2, 1)
    falls = {}
    for who, contestant in case.enter(programs, 2).items():
        for _ in range(2):
            contestant.advance(1)
            falls.setdefault(who, []).append(float(contestant.outcome()[0].mean()))
    assert 0 < falls["jaxfused"][0] < falls["jaxfused"][1]
    assert ("flatten" in falls) == name.startswith("mlp")
    assert all(x == pytest.approx(falls["optax"], rel=1e-3) for x in falls.values())


def test_soap_descends_as_the_plain_one_does_over_whole_periods():
    case = dataclasses.replace(cases.CASES["soap-gpt2"], shapes=lambda: [(24, 24), (24,)])
    assert "jaxfused" in measured(case)["contestants"]
    assert [measuring.round_steps(case, asked) for asked in (5, 100, 101)] == [10, 10, 20]


def test_soap_jax_runs_at_its_default_precision_and_in_tf32(monkeypatch):
    peer = types.ModuleType("soap_jax")
    peer.__spec__, precisions = importlib.machinery.ModuleSpec("soap_jax", None), set()
    peer.soap = lambda rate, precision: precisions.add(precision.name) or optax.sgd(rate)
    monkeypatch.setitem(sys.modules, "soap_jax", peer)
    case = cases.CASES["soap-gpt2"]
    assert case.workload.steps().keys() - case.unchecked == {"optax", "jaxfused", "bfloat16"}
    assert precisions == {"HIGHEST", "DEFAULT"}


def test_mixed_dtypes_and_calls_outside_jit_agree_with_optax():
    mixed = measured(cases.TreeCase(trees.mlp, dtype="mixed"))
    assert mixed["contestants"]["jaxfused"]["compile_s"] > 0
    assert mixed["parameter_bytes"] == 2 * 10_160 + 4 * 146
    assert measured(cases.CASES["mlp-eager"])["contestants"]["jaxfused"]["compile_s"] is None


@pytest.mark.parametrize(
    ("call_s", "calls", "counted_s"), [(0.001, 11, 0.001), (0.05, 3, 0.05), (2.0, 1, 2.009)]
)
def test_the_wait_for_a_rounds_first_call_counts_only_if_calls_are_long(
    call_s, calls, counted_s, monkeypatch
):
    made = []
    clock = types.SimpleNamespace(perf_counter=lambda: call_s * sum(made) + 0.0090001 * len(made))
    monkeypatch.setattr(timing, "time", clock)
    found = timing.race({"a": timing.Contestant(made.append, list)}, 50, timing.Rounds(2, 0.1))
    assert made == [1, 1] + [calls] * 2 * (calls > 1)
    assert found["a"]["median_ms"] == pytest.approx(counted_s * 1e3 / 50)


@pytest.mark.parametrize(("kind", "most_bytes"), [(cases.TreeCase, 1e6), (cases.EagerCase, 2e6)])
@pytest.mark.parametrize(("card_bytes", "is_early"), [(2e6, True), (6e5, False)])
def test_a_case_is_set_up_before_its_turn_only_if_it_surely_fits(
    kind, most_bytes, card_bytes, is_early, monkeypatch
):
    made, claims = [], []
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": card_bytes})
    config = types.SimpleNamespace(update=lambda *_: None)
    monkeypatch.setattr(
        measuring, "jax", types.SimpleNamespace(devices=lambda: [card], config=config)
    )
    monkeypatch.setattr(measuring, "set_up", lambda *_: made.append("set up") or (lambda: "result"))
    monkeypatch.setitem(cases.CASES, "small", kind(lambda: [(100, 100)]))
    settings = measuring.Settings(2, timing.Rounds(1, 0.1), 1)
    finish = measuring.prepare_case("small", settings, "cache", claims.append)
    assert (bool(made), bool(claims)) == (is_early, is_early)
    assert (finish(), made) == ("result", ["set up"])
    if is_early:  # Twice two contestants' parameters, moments and gradients.
        assert 2 * 2 * 4 * 40_000 <= claims[0] * card_bytes < most_bytes


def test_the_llama_learns_as_with_optax_and_its_memory_is_written(tmp_path):
    sizes = {"layers": 1, "vocabulary": 50, "width": 256, "tokens": 8}
    case = cases.LoopCase(llama.Llama(**sizes).training, workloads.plain_adamw)
    arrays = jax.live_arrays()
    programs = dict(case.lower(1))
    waiting = [x for x in jax.live_arrays() if x.ndim > 1 and not any(x is y for y in arrays)]
    assert programs and not waiting
    assert "jaxfused" in measured(case)["contestants"]
    options = [f"--{name}={size}" for name, size in sizes.items()]
    memory.main(["--optimizer", "sgd", "--jobs=1", *options, "--json", str(tmp_path / "out.json")])
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["model"].items() >= sizes.items()
    assert [x > 0 for x in report["temporary_bytes"]["sgd"].values()] == [True] * 2
    (params, _), _ = llama.Llama().types(optax.identity())
    assert 2 * optax.tree.size(params) // 10**6 == 4023


def test_memory_in_the_backward_pass_has_a_row_for_each_kind_of_step(monkeypatch, tmp_path):
    rows = memory._in_backward_rows(llama.Llama(1, 50, 256, 8), ["sgd"])
    assert {name: (row.model.scanned, row.clip) for name, row in rows.items()} == {
        "scanned, sgd": (True, False),
        "scanned, clip + sgd": (True, True),
        "unrolled, sgd": (False, False),
        "unrolled, clip + sgd": (False, True),
    }
    monkeypatch.setattr(memory, "_in_backward_rows", lambda *_: {"a": rows["scanned, clip + sgd"]})
    memory.main(["--in-backward", "--jobs=1", "--json", str(tmp_path / "out.json")])
    found = json.loads((tmp_path / "out.json").read_text())["in_backward_bytes"]["a"]
    assert list(found) == ["optax", "in_backward"]
    assert 0 < found["in_backward"] != found["optax"]


def test_only_the_last_contestant_repeats_the_backward_pass_for_a_clip():
    model = dataclasses.replace(cases._SCANNED_LLAMA, layers=2, vocabulary=50, width=256, tokens=8)
    case, scans = cases.CASES["in-backward-clip"], {}
    for name, (tx, wrap) in cases._ways_in(case.contestants, case.optimizer).items():
        text = jax.jit(wrap(model.step(tx))).lower(*model.types(tx)).as_text()
        scans[name] = text.count("stablehlo.while")
    assert scans == {"optax": 2, "fuse_fn": 2, "in_backward": 3}


def test_the_scanned_llama_learns_with_muon_as_with_optaxs():
    model = llama.Llama(2, 50, 256, 8, texts=2, dtype="float32", scanned=True)
    case = cases.LoopCase(model.training, workloads.muon_on_layers)
    assert "jaxfused" in measured(case)["contestants"]


def test_compile_times_are_written_by_stage(monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # It would slow the other tests.
    compiling.main(["--tree", "--leaves", "2", "--json", str(tmp_path / "out.json")])
    found = json.loads((tmp_path / "out.json").read_text())["seconds"]
    assert {name: list(x) for name, x in found.items()} == {
        "mlp": ["optax", "jaxfused"],
        "2 leaves": ["jaxfused"],
    }
    assert all(found["2 leaves"]["jaxfused"][x] > 0 for x in ("trace", "lower", "compile"))


def test_a_format_agrees_with_optax_and_states_its_floor_and_its_memory():
    case = dataclasses.replace(cases.CASES["llama-24-int8"], shapes=lambda: [(64, 128)])
    found = measured(case)
    assert found["floor_bytes"] / 8192 == pytest.approx(14.125, abs=0.01)
    stored = [found["bytes_a_parameter"][name]["stored"] for name in ("optax", "jaxfused")]
    assert stored == pytest.approx([12, 5.0625], abs=0.01)


def test_moves_are_counted_by_size_kind_and_dtype():
    hlo = """
        %a = f32[3,3,8,4]{3,2,1,0} copy(%p)
        ROOT %b = bf16[4,3,3,8]{3,2,1,0} transpose(%q), dimensions={3,0,1,2}
        %c = bf16[288]{0} transpose(%r), dimensions={0}
        %d = bf16[2,144,7]{2,1,0} copy(%activation)
        %e = f32[288]{0} add(%copy, %transpose)
        %f = s32[] copy(%count)
    """
    assert moves.count(hlo, {288}) == {"bf16 transpose": 2, "f32 copy": 1}


@pytest.mark.parametrize("name", ["mlp", "train-mlp"])
def test_a_contestant_that_disagrees_with_optax_is_not_timed(name, monkeypatch):
    class Wrong:
        clip_by_global_norm = optax.clip_by_global_norm

        def adamw(rate, weight_decay):
            return optax.adamw(1.1 * rate, weight_decay=weight_decay)

    monkeypatch.setitem(workloads.LIBRARIES, "jaxfused", Wrong)
    with pytest.raises(ValueError, match=r"optax is 0, .*jaxfused is 0\.\d+.* from optax"):
        measured(cases.CASES[name])


@pytest.mark.parametrize(("max_norm", "weight_decay"), [(1e9, 0.1), (1.0, 0.0)])
def test_a_contestant_that_skips_the_clip_or_the_decay_is_not_timed(
    max_norm, weight_decay, monkeypatch
):
    """The check has only five steps, as on Llama's tree."""
    lazy = types.SimpleNamespace(
        clip_by_global_norm=lambda _: optax.clip_by_global_norm(max_norm),
        adamw=lambda rate, **_: optax.adamw(rate, weight_decay=weight_decay),
    )
    monkeypatch.setitem(workloads.LIBRARIES, "jaxfused", lazy)
    with pytest.raises(ValueError, match="from optax"):
        measured(cases.TreeCase(lambda: [(1024, 1024)]))


@pytest.mark.parametrize("error", [1.0, math.nan])
def test_a_disagreement_names_the_leaves(error):
    def contestant(*values):
        return timing.Contestant(lambda _: None, lambda: [jnp.full(3, x) for x in values])

    heat = {"optax": contestant(1.0, 2.0, 3.0), "jaxfused": contestant(1.0, 2.0 + error, 3.0)}
    with pytest.raises(ValueError, match=r"leaves of jaxfused that differ are \[1\]"):
        next(measuring._checked(cases.CASES["mlp"], iter([heat])))


def dump_draw(devices, folder):
    seed = compile_only.placed(jax.ShapeDtypeStruct((), "int32"), devices)
    lowered = trees._normal.lower(seed, (768, 2304), "float32")
    lowered.compile({"xla_dump_to": str(folder), "xla_dump_emitter_re": "ptx|llvm"})
    return lowered


def test_no_kernel_of_a_draw_starts_before_the_one_ahead_has_ended(tmp_path):
    compile_only.compile_for("sm_90", dump_draw, tmp_path)
    code = "".join(x.read_text() for x in tmp_path.glob("*.ptx"))
    assert "ld.global.nc" in code
    assert "griddepcontrol" not in code


@pytest.mark.parametrize("argv", [["gpt3"], ["--steps", "0"], ["--json", "no/such/folder/x"]])
def test_bad_arguments_are_named(argv, capsys):
    with pytest.raises(SystemExit):
        bench.main(argv)
    assert argv[0] in capsys.readouterr().err.splitlines()[-1]
