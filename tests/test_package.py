"""What the package exports and loads, how its imports run, and `python -m jaxfused`."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
import types

import jax
import optax
import pytest

import jaxfused
from jaxfused import __main__ as command
from jaxfused.pallas import devices, probe
from tests.support.pages import ROOT

PACKAGE = ROOT / "jaxfused"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
PUBLIC = {name: getattr(jaxfused, name) for name in jaxfused.__all__}


def file_of(module):
    stem = "/".join(module.split(".")[1:])
    files = f"{stem}.py", f"{stem}/__init__.py".lstrip("/")
    return next((x for x in files if x in SOURCES and module.split(".")[0] == "jaxfused"), None)


def imports_of(file):
    for node in ast.walk(ast.parse(SOURCES[file])):
        if isinstance(node, ast.Import):
            yield from (file_of(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (
                file_of(f"{node.module}.{x.name}") or file_of(node.module) for x in node.names
            )


def test_every_module_imports_as_the_architecture_page_says():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Who knows what")[1]
    rows = re.findall(r"^\| ([a-z]+) \| (.*) \| .* \|(.*)\|$", section, re.MULTILINE)
    parts = {place: part for part, places, _ in rows for place in re.findall("`(.*?)`", places)}

    def part_of(file):
        return parts[max((place for place in parts if file.startswith(place)), key=len)]

    graph = {file: set(imports_of(file)) - {None} for file in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()
    found = {(part_of(a), part_of(b)) for a in graph for b in graph[a] if part_of(a) != part_of(b)}
    assert found == {(a, b) for a, _, others in rows for b in re.findall(r"\w+", others)}


def test_private_jax_stands_in_one_place():
    private = re.compile(
        r"\._src\b|\bf_locals\b|[(, ]_[a-z_]+=|xla_client|module_context|manual_axis_type"
        r"|get_bind_params|\.ctx\.manager|(?<!self)\._(?!_|replace|fields|make)[a-z]"
    )
    code = {file: re.sub(r"jaxfused\._\w+", "", text) for file, text in SOURCES.items()}
    assert {file.split("/")[0] for file in code if private.search(code[file])} == {"internals"}


def test_the_exports_are_the_imported_names():
    assert PUBLIC.keys() == set(re.findall(r" as ([^_]\w*)", SOURCES["__init__.py"]))
    with pytest.raises(AttributeError, match="adamx"):
        _ = jaxfused.adamx


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {"NotFusedWarning"}))
def test_a_docstring_describes_each_argument(name):
    section = inspect.getdoc(PUBLIC[name]).split("Args:\n")[1].split("\n\n")[0]
    described = re.findall(r"^    \**(\w+):", section, re.MULTILINE)
    assert described == list(inspect.signature(PUBLIC[name]).parameters)


def test_importing_and_making_an_optimizer_start_no_back_end_and_load_no_gpu_module():
    code = """
import sys, optax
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
    assert "`@jaxfused.fuse_fn`" in repr(jaxfused.explain(optax.adamw(1e-3), params))
