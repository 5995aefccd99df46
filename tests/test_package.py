"""What the package exports and loads, how its imports run, and `python -m jaxfused`."""

import ast
import graphlib
import re
import subprocess
import sys
import types

import jax
import optax
import pytest

import jaxfused
from jaxfused import __main__ as command
from jaxfused import _public
from jaxfused.pallas import devices, probe
from tests.support.pages import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in (ROOT / "jaxfused").rglob("*.py")
    if path.stem != "__init__"
}
# The packages that each may import. The private modules at the top serve all of them.
BELOW = {
    "internals": set(),
    "transforms": set(),
    "pallas": {"internals"},
    "fusion": {"internals", "pallas"},
    "_api": {"internals", "fusion", "transforms"},
    "bench": set(),
}


def imports_of(module):
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_imports_run_one_way():
    graph = {module: set(imports_of(module)) & set(SOURCES) for module in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()
    crossings = {(a.split(".")[1], b.split(".")[1]) for a in graph for b in graph[a]}
    between = {(a, b) for a, b in crossings if a != b and a in BELOW and b in BELOW}
    assert between == {(a, b) for a in BELOW for b in BELOW[a]}


def test_private_jax_stands_in_one_place():
    private = re.compile(r"\._src\b|\bf_locals\b|[(, ]_[a-z_]+=")
    users = {module.split(".")[1] for module, text in SOURCES.items() if private.search(text)}
    assert users == {"internals"}


def test_the_exports_are_the_documented_names():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`(\w+)[(`]", " ".join(rows)))
    exported = {name for name in dir(jaxfused) if not name.startswith("_")}
    assert exported == {name for name in dir(_public) if not name.startswith("_")}
    assert exported <= documented
    assert all(getattr(jaxfused, name).__doc__ for name in exported)
    with pytest.raises(AttributeError, match="adamx"):
        _ = jaxfused.adamx


def test_importing_loads_nothing_and_making_an_optimizer_starts_no_back_end():
    code = """
import sys, optax
before = set(sys.modules)
import jaxfused
assert set(sys.modules) - before == {"jaxfused"}
from jaxfused import *
optax.chain(clip_by_global_norm(1.0), adamw(1e-3))
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not [name for name in sys.modules if name.startswith("jax.experimental.pallas")]
assert not [name for name in sys.modules if name.startswith("jax.experimental.mosaic")]
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_type_checker_sees_the_signatures(tmp_path):
    pytest.importorskip("mypy")
    wrong = [
        "jaxfused.adamw(1e-3, weight_decai=0.1)",
        "jaxfused.sgd(1e-3, implementation='cuda')",
        "jaxfused.fuse_fn(double)('text')",
        "jaxfused.explain(double, 1).launch",
        "jaxfused.adamx",
    ]
    lines = ["import jaxfused", "def double(x: int) -> int: return 2 * x", *wrong]
    lines += [f"reveal_type(jaxfused.{name})" for name in jaxfused.__all__]
    (tmp_path / "user.py").write_text("\n".join(lines))
    arguments = sys.executable, "-m", "mypy", tmp_path / "user.py"
    output = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r":(\d+): error", output) == ["3", "4", "5", "6", "7"]
    assert len(re.findall(r'type is "(def |Overload\()', output)) == len(jaxfused.__all__)


@pytest.mark.parametrize(
    ("platforms", "visible", "driver", "packages", "reason"),
    [
        ("cpu", "0", True, ["jax-cuda13-plugin"], "JAX_PLATFORMS is 'cpu'"),
        (None, "", True, ["jax-cuda13-plugin"], "CUDA_VISIBLE_DEVICES"),
        (None, "0", False, [], "no driver"),
        (None, "0", True, [], "Install `jax[cuda13]`"),
        (None, "0", True, ["jax-cuda13-plugin"], "JAX_PLATFORMS=cuda"),
    ],
)
def test_the_command_says_why_there_is_no_gpu(
    monkeypatch, capsys, platforms, visible, driver, packages, reason
):
    monkeypatch.setattr(devices, "gpus", list)
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": platforms})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(command.shutil, "which", lambda _: driver)
    monkeypatch.setattr(
        command.importlib.metadata,
        "distributions",
        lambda name: [types.SimpleNamespace(version="1")] * (name in packages),
    )
    command.main([])
    assert reason in capsys.readouterr().out.split("The kernels do not run here: ")[1]


def test_the_command_reports_versions_devices_and_a_failed_probe(monkeypatch, capsys):
    monkeypatch.setattr(devices, "gpus", jax.devices)
    monkeypatch.setattr(probe, "failure", lambda: "a probe launch gave a wrong result")
    command.main([])
    versions, found, verdict, _ = capsys.readouterr().out.splitlines()
    assert f"jaxfused {jaxfused.__version__}" in versions and f"jax {jax.__version__}" in versions
    assert found == f"Devices: {jax.local_device_count()} x {jax.devices()[0].device_kind}"
    assert verdict == "The kernels do not run here: a probe launch gave a wrong result."


@pytest.mark.gpu
def test_the_command_finds_the_kernels_working():
    output = subprocess.check_output([sys.executable, "-m", "jaxfused"], cwd=ROOT, text=True)
    assert "The kernels run here" in output
    assert ("16 bits runs too" in output) == devices.is_hopper()


def test_a_new_users_slips_get_their_cure(standard_promotion):
    tx, params = jaxfused.adamw(1e-3), {"w": jax.numpy.ones(2)}
    with pytest.raises(AttributeError, match=r"Use `optax\.chain`"):
        _ = jaxfused.chain
    with pytest.raises(ValueError, match="order `grads, state, params`"):
        jaxfused.step(tx, params, params, tx.init(params))
    for adamw in jaxfused.adamw, optax.adamw:
        with pytest.raises(TypeError, match="got `adamw` itself"):
            jaxfused.explain(adamw, params)
    assert "`jaxfused.fuse`" in repr(jaxfused.explain(optax.adamw(1e-3), params))
