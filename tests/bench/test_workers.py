import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from jaxfused.bench import workers
from tests.support.pages import ROOT


def meet(folder, name, other, room):
    """It is prepared only once the other has begun, and its result is what happened by its turn."""
    log = folder / "log"

    def note(event):
        with log.open("a") as file:
            print(event, file=file)

    note(f"{name} began")
    while f"{other} began" not in log.read_text():
        time.sleep(0.01)
    note(f"{name} prepared")
    return lambda: (os.getpid(), set(log.read_text().splitlines()))


def refuse(room):
    raise ValueError("no memory")


def die_in_turn(room):
    return lambda: os._exit(7)


def claim(share, room):
    granted = room.claim(share)
    return lambda: granted


def never_prepare(room):
    print("preparing", flush=True)
    signal.pause()


def test_a_batch_prepares_at_once_and_before_any_turn_and_a_failure_costs_no_other(tmp_path):
    tasks = {
        "a": functools.partial(meet, tmp_path, "a", "b"),
        "b": functools.partial(meet, tmp_path, "b", "a"),
        "raises": refuse,
        "dies": die_in_turn,
    }
    results = {}

    def record(name, result):
        results[name] = result
        if not isinstance(result, workers.Failure):
            with pytest.raises(ProcessLookupError):
                os.kill(result[0], 0)

    workers.take_turns(tasks, 3, record)
    assert list(results) == list(tasks)
    assert results["a"][1] == results["b"][1] == {"a began", "b began", "a prepared", "b prepared"}
    assert results["raises"] == workers.Failure("ValueError: no memory")
    assert results["dies"] == workers.Failure("its process ended with status 7")


def test_the_room_is_given_once_and_its_holder_goes_first():
    shares, results = {"huge": 1.5, "a": 0.6, "b": 0.6}, {}
    tasks = {name: functools.partial(claim, x) for name, x in shares.items()}
    workers.take_turns(tasks, 3, results.__setitem__)
    assert list(results.values()) == [True, False, False]
    assert list(results)[1] == "huge"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda x: x.name)
def test_no_child_outlives_its_parent(how):
    code = """
import signal
from tests.bench.test_workers import never_prepare, workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
workers.take_turns({"a": never_prepare}, 1, print)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"preparing\n"
        parent.send_signal(how)
        parent.communicate(timeout=100)  # The child holds the pipe open for as long as it lives.
    assert parent.returncode == -how
