import dataclasses
import functools
import json

import jax
import optax
import pytest

from jaxfused.bench import largest

STANDARD = {"jax_numpy_dtype_promotion": "standard", "jax_numpy_rank_promotion": "allow"}
TINY = ["--vocabulary=50", "--width=256", "--tokens=8", "--steps=3"]


@pytest.fixture(autouse=True)
def own_pool(monkeypatch):
    """Or the processes of later tests would each ask for the whole card."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.05")


@pytest.fixture
def standard_promotion_in_all_threads():
    before = {x: getattr(jax.config, x) for x in STANDARD}
    for name, value in STANDARD.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(("fixed", "a_layer"), [(0, 0), (7000, 25), (3000, 700), (150_000, 0)])
@pytest.mark.parametrize("limit", [100, 3500, 12_000, 79_000, 144_000])
def test_the_most_layers_that_fit_are_found_in_three_compilations(fixed, a_layer, limit):
    def stored(layers):
        return 800 + 2200 * layers

    @functools.cache
    def planned(layers):
        return stored(layers) + fixed + a_layer * layers

    found = largest.deepest(stored, planned, limit)
    assert planned.cache_info().misses <= 3
    assert found == sum(planned(layers) <= limit for layers in range(1, 100))


def test_a_depth_that_the_line_overrates_is_not_taken():
    sizes = {10: 200, 9: 190, 8: 180, 7: 170, 6: 101, 5: 50}
    assert largest.deepest(lambda layers: 10 * layers, sizes.get, 100) == 5


@pytest.mark.usefixtures("standard_promotion_in_all_threads")
def test_a_contestant_fills_the_memory_and_learns_after_one_that_fails(
    monkeypatch, tmp_path, capsys
):
    name, path = "optax-float32-scanned", tmp_path / "out.json"
    heavy = dataclasses.replace(largest.CONTESTANTS[name], tx=optax.chain(*[optax.trace(0.5)] * 9))
    monkeypatch.setitem(largest.CONTESTANTS, "heavy", heavy)
    with pytest.raises(SystemExit, match=r"No falling loss for heavy\.$"):
        largest.main([*TINY, "--gigabytes=0.022", f"--json={path}", "--contestant", "heavy", name])
    failed, found = json.loads(path.read_text())["largest"].values()
    assert "No layer fits into 0.022 GB" in failed["error"]
    assert 11e6 < found["stored_bytes"] + found["temporary_bytes"] <= 22e6
    assert found["stored_bytes"] == 12 * found["parameters"] + 4
    first, second, last = found["losses"]
    assert first > second > last and f"{last:.3f}" in capsys.readouterr().out


@pytest.mark.usefixtures("standard_promotion_in_all_threads")
def test_ours_learns_in_four_bytes_a_parameter(monkeypatch, tmp_path):
    monkeypatch.setattr(largest, "deepest", lambda *_: 1)  # The search compiles several times.
    path = tmp_path / "out.json"
    largest.main([*TINY, "--gigabytes=1", f"--json={path}", "--contestant=jaxfused"])
    found = json.loads(path.read_text())["largest"]["jaxfused"]
    assert found["stored_bytes"] / found["parameters"] == pytest.approx(4.06, abs=0.02)
    assert found["losses"][-1] < found["losses"][0]


@pytest.mark.parametrize("argv", [["--steps", "1"], ["--json", "no/such/folder/x"]])
def test_bad_arguments_are_named(argv, capsys):
    with pytest.raises(SystemExit):
        largest.main(argv)
    assert argv[0] in capsys.readouterr().err.splitlines()[-1]
