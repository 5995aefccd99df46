import functools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from jaxfused.bench import workers
from tests.support.pages import ROOT


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def quick(claim):
    return os.getpid


def touch_after(path):
    time.sleep(1)
    path.touch()
    return quick


class SlowToStart:
    """Its process takes a second to unpickle it, as if it imported something."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch_after, (self.path,)


def refuse(claim):
    raise ValueError("no memory")


def die_in_turn(claim):
    return lambda: os._exit(7)


def tick(folder, claim):
    """A process that it starts adds to a file, and it is prepared only once `done` exists."""
    script = "until [ -e done ]; do echo >>ticks; sleep 0.01; done"
    subprocess.run(["sh", "-c", script], cwd=folder, check=True)
    return lambda: "ticked"


def count_ticks(folder, claim):
    def finish():
        before = (folder / "ticks").stat().st_size
        time.sleep(0.3)
        (folder / "done").touch()
        return (folder / "ticks").stat().st_size - before

    wait_for(folder / "ticks")
    return finish


def keep(share, folder, claim):
    """No turn begins until all four have started. It gives the shares that are kept in its turn."""
    (folder / f"{os.getpid()}.started").touch()
    while len(list(folder.glob("*.started"))) < 4:
        time.sleep(0.01)
    if share is None:
        time.sleep(0.5)
    else:
        claim(share)
        (folder / f"{share}.kept").touch()
        time.sleep(1)

    def finish():
        kept = sorted(float(x.stem) for x in folder.glob("*.kept"))
        (folder / f"{share}.kept").unlink(missing_ok=True)
        return kept

    return finish


def take_all(claim):
    claim(1.0)
    return lambda: "taken"


def after(seconds, task, claim):
    time.sleep(seconds)
    return task(claim)


def tick_and_fail(folder, claim):
    def keep_ticking():
        while True:
            with (folder / "ticks").open("a") as ticks:
                ticks.write(".")
            time.sleep(0.01)

    threading.Thread(target=keep_ticking).start()
    wait_for(folder / "ticks")
    refuse(claim)


def die_while_claiming(claim):
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    claim(1.5)


def never_prepare(folder, claim):
    (folder / "preparing").touch()
    while True:
        signal.pause()


def never_finish(folder, claim):
    wait_for(folder / "preparing")
    return lambda: (print("in its turn", flush=True), signal.pause())


def test_a_process_ends_with_its_turn_and_a_failure_costs_no_other():
    late = functools.partial(after, 1, quick)
    tasks, results = {"a": late, "raises": refuse, "dies": die_in_turn, "b": quick}, {}

    def record(name, result):
        results[name] = result
        if not isinstance(result, workers.Failure):
            with pytest.raises(ProcessLookupError):
                os.kill(result, 0)

    workers.take_turns(tasks, 2, record)
    assert next(iter(results)) == "a"
    assert len({results["a"], results["b"], os.getpid()}) == 3
    assert results["raises"] == workers.Failure("ValueError: no memory")
    assert results["dies"] == workers.Failure("its process ended with status 7")


def test_no_turn_begins_while_a_process_starts_and_cannot_be_paused(tmp_path):
    started, seen = tmp_path / "started", []
    tasks = {"first": quick, "slow": SlowToStart(started)}
    workers.take_turns(tasks, 2, lambda *_: seen.append(started.exists()))
    assert seen == [True, True]


def test_memory_is_free_again_after_its_turn():
    results = {}
    workers.take_turns({"a": take_all, "b": take_all}, 1, results.__setitem__)
    assert results == {"a": "taken", "b": "taken"}


def test_a_turn_pauses_a_slow_task_with_its_children_and_does_not_wait_for_it(tmp_path):
    slow, counts = (functools.partial(task, tmp_path) for task in (tick, count_ticks))
    results = {}
    workers.take_turns({"first": quick, "slow": slow, "counts": counts}, 2, results.__setitem__)
    assert list(results.items())[1:] == [("counts", 0), ("slow", "ticked")]


def test_a_claim_waits_for_room_and_whoever_keeps_none_finds_the_card_empty(tmp_path):
    shares, results = {"first": None, "huge": None, "a": 0.6, "b": 0.7}, {}
    tasks = {name: functools.partial(keep, x, tmp_path) for name, x in shares.items()}
    workers.take_turns(tasks, 4, results.__setitem__)
    assert next(iter(results)) == "first"
    assert results.pop("first") in ([0.6], [0.7])
    assert results == {"huge": [], "a": [0.6], "b": [0.7]}


def test_a_claim_does_not_put_off_a_turn_that_could_begin():
    results = {}
    workers.take_turns(
        {"late": functools.partial(after, 1, take_all), "ready": quick}, 2, results.__setitem__
    )
    assert list(results) == ["ready", "late"]


def test_the_threads_of_a_failed_task_do_not_run_through_a_turn(tmp_path):
    fails, counts = (functools.partial(task, tmp_path) for task in (tick_and_fail, count_ticks))
    results = {}
    workers.take_turns(
        {"counts": functools.partial(after, 1, counts), "fails": fails}, 2, results.__setitem__
    )
    assert results == {"counts": 0, "fails": workers.Failure("ValueError: no memory")}


def test_a_process_that_dies_as_it_waits_for_room_costs_no_other():
    results = {}
    workers.take_turns(
        {"a": quick, "dies": die_while_claiming, "b": take_all}, 2, results.__setitem__
    )
    assert results["dies"] == workers.Failure(f"its process ended with status {-signal.SIGALRM}")
    assert results["b"] == "taken"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda x: x.name)
def test_no_child_outlives_its_parent_not_even_a_paused_one(how, tmp_path):
    code = """
import functools, pathlib, signal, sys
from tests.bench.test_workers import never_finish, never_prepare, workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
folder = pathlib.Path(sys.argv[1])
tasks = {x.__name__: functools.partial(x, folder) for x in (never_finish, never_prepare)}
workers.take_turns(tasks, 2, print)
"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"in its turn\n"
        parent.send_signal(how)
        parent.communicate(timeout=100)  # A child holds the pipe open for as long as it lives.
    assert parent.returncode == -how
