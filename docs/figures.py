"""Rewrites the tables and the chart of the docs from the benchmark's results, a folder a card.

A table follows a comment such as `<!-- speed gpt2 lora -->`, which names its kind and its cases.
`<!-- h100/speed gpt2 -->` takes them from `h100/` in place of `h200/`.
"""

import collections
import json
import math
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxfused.bench import trees
from jaxfused.bench.workloads import OPTAX_SETUPS
from jaxfused.fusion.matrices import rounds

DOCS = pathlib.Path(__file__).parent
CHART = {"gpt2": "GPT-2", "resnet50": "ResNet-50", "lora": "LoRA", "llama": "Llama"}
_PEERS = *OPTAX_SETUPS, "torch"
_OTHER_RESULTS = "seconds", "temporary_bytes", "in_backward_bytes", "largest"
_STEADY = 0.02  # A range of the rounds is shown only if it is a larger share of their median.
_TABLE = re.compile(r"(<!-- (?:(\w+)/)?(\w+)([^>]*) -->\n)(?:\|.*\n)*")
PAGES = [
    page
    for page in (DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md")))
    if _TABLE.search(page.read_text())
]

Cases = dict[str, Any]
Rows = Iterator[dict[str, str]]


def load(folder: pathlib.Path) -> Cases:
    """Every case by its name. The results of each other command, as of `bench.memory`, are one."""
    cases: Cases = {}
    for path in sorted(folder.glob("*.json")):
        report = json.loads(path.read_text())
        found = report.get("cases") or {x: report[x] for x in _OTHER_RESULTS if x in report}
        if twice := sorted(found.keys() & cases.keys()):
            raise ValueError(f"{path.name} has {', '.join(twice)} again. Delete the older figures.")
        cases |= found
    return cases


def saved() -> dict[str, Cases]:
    return {card: load(DOCS / card) for card in ("h200", "h100")}


def _time(result: dict[str, float] | None) -> str:
    if not result:
        return ""
    median_ms = result["median_ms"]
    spread = (result["max_ms"] - result["min_ms"]) / median_ms
    return f"{median_ms:.3f}" + (f" ({spread:.0%})" if spread > _STEADY else "")


def _setups_ms(case: dict[str, Any]) -> list[float]:
    """The time of each set-up of optax that took part."""
    return [x["median_ms"] for who, x in case["contestants"].items() if who in OPTAX_SETUPS]


def speed(cases: Cases, names: Sequence[str]) -> Rows:
    has_setups = any(len(_setups_ms(cases[name])) > 1 for name in names)
    for name in names:
        case = cases[name]
        results, floor_ms = case["contestants"], case.get("floor_ms", 0)
        ours_ms, has_floor = results["jaxfused"]["median_ms"], floor_ms > 0.01
        memory = case.get("bytes_a_parameter", {}).get("jaxfused")
        yield {
            "Case": f"`{name}`",
            **{who: _time(results.get(who)) for who in (*_PEERS, "jaxfused", "unsharded")},
            "Floor": f"{floor_ms:.3f}" if has_floor else "",
            "Share of the floor": f"{floor_ms / ours_ms:.1%}" if has_floor else "",
            "Against optax": f"{results['optax']['median_ms'] / ours_ms:.2f}x",
            "Against its best": f"{min(_setups_ms(case)) / ours_ms:.2f}x" if has_setups else "",
            "Bytes (peak)": f"{memory['stored']:.2f} ({memory['peak']:.2f})" if memory else "",
        }


def headline(cases: Cases, names: Sequence[str]) -> Rows:
    """As `speed`, with only the fastest of optax's set-ups beside the plain one."""
    for name, row in zip(names, speed(cases, names), strict=True):
        best = {"optax at its best": f"{min(_setups_ms(cases[name])):.3f}"}
        rest = "torch", "jaxfused", "Share of the floor", "Against its best"
        yield {"Case": row["Case"], "optax": row["optax"], **best, **{x: row[x] for x in rest}}


def lost(cases: Cases, _: Sequence[str]) -> Rows:
    """The cases in which a peer's median is over 1% below ours, which may go by `fuse_fn`."""

    def loses(results: Any) -> bool:
        best_ms = min(results[who]["median_ms"] for who in _PEERS if who in results)
        return results["jaxfused"]["median_ms"] > 1.01 * best_ms

    raced = {
        name: {"contestants": {"jaxfused": results.get("fuse_fn")} | results}
        for name, case in cases.items()
        if (results := case.get("contestants"))
    }
    for row in speed(raced, sorted(name for name, x in raced.items() if loses(x["contestants"]))):
        yield {key: row[key] for key in ("Case", *_PEERS, "jaxfused")}


def contestants(cases: Cases, names: Sequence[str]) -> Rows:
    for name in names:
        results = cases[name]["contestants"]
        for who, result in results.items():
            size = result["temporary_bytes"]
            yield {
                "Case": f"`{name}`",
                "Contestant": who,
                "ms a step": _time(result),
                "Against optax": f"{results['optax']['median_ms'] / result['median_ms']:.2f}x",
                "Temporary": f"{size / 1e6:,.0f} MB" if size else "",
            }


def soaps(cases: Cases, names: Sequence[str]) -> Rows:
    """As `contestants`. optax has no SOAP, and the benchmark's plain one runs under its name."""
    for row in contestants(cases, names):
        yield {key.replace("optax", "plain"): x.replace("optax", "plain") for key, x in row.items()}


def temporary(cases: Cases, names: Sequence[str]) -> Rows:
    for name in names:
        results = cases[name]["contestants"]
        sizes = {who: results[who]["temporary_bytes"] / 1e6 for who in ("optax", "jaxfused")}
        yield {"Case": f"`{name}`", **{who: f"{size:,.2f} MB" for who, size in sizes.items()}}


def _megabytes(sizes: dict[str, int]) -> dict[str, str]:
    return {who: f"{size / 1e6:,.0f} MB" for who, size in sizes.items()}


def unrolled(cases: Cases, _: Sequence[str]) -> Rows:
    for name, sizes in cases["temporary_bytes"].items():
        yield {"Optimizer": name, **_megabytes(sizes)}


def backward_memory(cases: Cases, _: Sequence[str]) -> Rows:
    for name, sizes in cases["in_backward_bytes"].items():
        yield {"Step": name, **_megabytes(sizes)}


def one_line_speed(cases: Cases, names: Sequence[str]) -> Rows:
    for name in names:
        results = cases[name]["contestants"]
        extra = results["fuse_fn"]["median_ms"] / results["jaxfused"]["median_ms"] - 1
        sizes = {f"Temporary, {x}": results[x]["temporary_bytes"] for x in ("optax", "fuse_fn")}
        yield {"Case": f"`{name}`", "Against changed names": f"{extra:+.1%}", **_megabytes(sizes)}


def backward_speed(cases: Cases, names: Sequence[str]) -> Rows:
    for name in names:
        results = cases[name]["contestants"]
        ratio = results["in_backward"]["median_ms"] / results["fuse_fn"]["median_ms"]
        times = {who: _time(result) for who, result in results.items()}
        yield {"Case": f"`{name}`", **times, "Time over fuse_fn's": f"{ratio:.3f}x"}


def largest(cases: Cases, _: Sequence[str]) -> Rows:
    for name, result in cases["largest"].items():
        if "error" in result:
            raise ValueError(f"{name} has no largest model, since it failed: {result['error']}")
        yield {
            "Contestant": f"`{name}`",
            "Layers": str(result["layers"]),
            "Parameters": f"{result['parameters'] / 1e9:.1f}B",
            "With their state": f"{result['stored_bytes'] / 1e9:.1f} GB",
            "Temporary": f"{result['temporary_bytes'] / 1e9:.1f} GB",
            "A step": f"{result['step_s']:.2f} s",
            "Loss": f"{result['losses'][0]:.2f} to {result['losses'][-1]:.2f}",
        }


def compiling(cases: Cases, _: Sequence[str]) -> Rows:
    for name, results in cases["seconds"].items():
        theirs, ours = (sum(results.get(who, {}).values()) for who in ("optax", "jaxfused"))
        yield {
            "Tree": name,
            "optax": f"{theirs:.1f} s" if theirs else "",
            "jaxfused": f"{ours:.1f} s",
            "Share of optax's": f"{ours / theirs:.0%}" if theirs else "",
        }


def sharing(cases: Cases, counts: Sequence[str]) -> Rows:
    """A model of `muon-llama` on several GPUs, from the rounds that are planned for them."""
    alone_ms = cases["muon-llama"]["contestants"]["jaxfused"]["median_ms"]
    kinds = [
        rounds.Kind(count, 1, min(shape) ** 2 * sum(shape), 4 * math.prod(shape))
        for shape, count in collections.Counter(trees.llama_matrices()).items()
    ]
    for gpus in map(int, counts):
        planned, mb_per_ms = rounds.plan(kinds, gpus, in_order=False), 450 if gpus <= 8 else 50
        work = sum(max(x.each * kinds[x.kind].cost for x in parts) for parts in planned)
        share = work / sum(kind.leaves * kind.cost for kind in kinds)
        batches_mb = [max(x.each * kinds[x.kind].size_bytes for x in y) / 1e6 for y in planned]
        teams = (rounds.team_size(parts, gpus, shards=1) for parts in planned)
        received = {  # The momentum comes in float32, and a result in float16.
            "Received, FSDP": 1.5 * sum(batches_mb),
            "Received, replicated": sum(
                n * mb / 2 for n, mb in zip(teams, batches_mb, strict=True)
            ),
        }
        yield {
            "GPUs": str(gpus),
            "Rounds": str(len(planned)),
            "Busiest GPU's work": f"{share:.1%}, {share * alone_ms:.1f} ms",
            **{name: f"{mb:,.0f} MB, {mb / mb_per_ms:.1f} ms" for name, mb in received.items()},
        }


def _table(rows: list[dict[str, str]]) -> str:
    """Without the columns that are empty."""
    keys = [key for key in rows[0] if any(row[key] for row in rows)]
    head, *body = (" | ".join(x) for x in (keys, *([row[key] for key in keys] for row in rows)))
    rule = "|---" + "|--:" * (len(keys) - 1) + "|\n"
    return f"| {head} |\n{rule}" + "".join(f"| {line} |\n" for line in body)


def filled(page: str, cards: dict[str, Cases]) -> str:
    tables = speed, headline, lost, contestants, soaps, temporary, unrolled, compiling, sharing
    of_fuse_fn = one_line_speed, backward_memory, backward_speed, largest
    kinds = {kind.__name__: kind for kind in (*tables, *of_fuse_fn)}

    def fill(match: re.Match[str]) -> str:
        comment, card, kind, names = match.groups()
        return comment + _table(list(kinds[kind](cards[card or "h200"], names.split())))

    return _TABLE.sub(fill, page)


def draw(cases: Cases, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 2.8), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(CHART)), CHART.items(), strict=True):
        results, setups_ms = cases[name]["contestants"], _setups_ms(cases[name])
        bars = [
            ("optax", results["optax"]["median_ms"], "0.55"),
            *([("its best", min(setups_ms), "0.55")] if len(setups_ms) > 1 else []),
            ("torch", results["torch"]["median_ms"], "0.75"),
            ("jaxfused", results["jaxfused"]["median_ms"], "C0"),
        ]
        labels, times_ms, colors = zip(*bars, strict=True)
        axes.bar_label(axes.bar(labels, times_ms, color=colors), fmt="%.2f")
        axes.tick_params(labelsize="small")
        axes.axhline(cases[name]["floor_ms"], color="black", linestyle="--", linewidth=1)
        axes.set(title=title, yticks=[], ylim=(0, 1.15 * max(times_ms)))
        axes.spines[["left", "right", "top"]].set_visible(False)
    figure.supxlabel("Clip + AdamW on an H200, ms a step. Dashed: the floor.", fontsize="medium")
    figure.savefig(path)


if __name__ == "__main__":
    results = saved()
    for page in PAGES:
        page.write_text(filled(page.read_text(), results))
    draw(results["h200"], DOCS / "speed.png")
