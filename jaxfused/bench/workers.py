"""Runs tasks in processes of their own, which prepare side by side and finish one at a time."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# CUDA does not survive a fork, so processes come from a server that only imports.
CONTEXT = multiprocessing.get_context("forkserver")
_DRAIN_S = 0.15  # For the kernels that a process has launched before it is paused.
_BEGUN, _PREPARED = "begun", "prepared"

# Waits until this share of the card's memory, at most 1, is the task's to keep until its turn.
Claim = Callable[[float], None]
# `finish = task(claim)` prepares, and `finish()` gives the result. Tasks and results are pickled.
Task = Callable[[Claim], Callable[[], Any]]


class Failure(NamedTuple):
    """The result of a task that raised an exception, or whose process died."""

    reason: str


def _watchdog(pid: int | None) -> subprocess.Popen[bytes]:
    """Ends a child if this process is killed. A paused one could not, and would keep the card."""
    command = ["sh", "-c", f"read _; kill -s KILL -- {pid} -{pid} 2>/dev/null"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _serve(task: Task, parent: Connection) -> None:
    def claim(share: float) -> None:
        parent.send(share)
        parent.recv()

    os.setpgrp()  # The group is paused with its assemblers, and leaves Ctrl-C to the parent.
    try:
        parent.send(_BEGUN)
        finish = task(claim)
        parent.send(_PREPARED)
        parent.recv()
        parent.send(finish())
    except Exception as error:
        traceback.print_exc()
        parent.send(Failure(f"{type(error).__name__}: {error}"))


class _Worker:
    def __init__(self, name: str, task: Task) -> None:
        self.name, self.is_ready = name, False
        self.claimed: float | None = None  # Of the card's memory, while it waits for that.
        self.share: float | None = None  # The same, once it is granted.
        self._has_begun = False
        self._failure: Failure | None = None
        self.pipe, other_end = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(task, other_end))
        with other_end:  # Once only the child has it, its death closes the pipe.
            self._process.start()
        self._watchdog = _watchdog(self._process.pid)

    @property
    def can_wait(self) -> bool:
        """Through the turns of others, which may need all of the card."""
        return self._has_begun and self.share is None

    def _answer(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Failure(f"its process ended with status {self._process.exitcode}")

    def _resume(self) -> None:
        with contextlib.suppress(ConnectionError):  # If it has died, the next answer says so.
            self.pipe.send(None)

    def listen(self) -> None:
        """Takes the next message of a task that prepares."""
        message = self._answer()
        if isinstance(message, Failure):
            self.is_ready, self._failure = True, message
            self._process.kill()  # Its other threads would run through the turns of others.
        elif message == _BEGUN:
            self._has_begun = True
        elif message == _PREPARED:
            self.is_ready = True
        else:
            self.claimed, self.share = message, None

    def grant(self, free_share: float) -> None:
        if self.claimed is not None and self.claimed <= free_share:
            self.claimed, self.share = None, self.claimed
            self._resume()

    def finish(self) -> Any:
        self._resume()
        return self._failure or self._answer()

    def signal(self, number: int) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        self._watchdog.kill()
        self._watchdog.communicate()
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _wait_for_turns(workers: list[_Worker]) -> None:
    """Until some are ready, and all the others can wait."""
    while True:
        busy = {x.pipe: x for x in workers if not x.is_ready}
        if len(busy) == len(workers):  # Later claims wait, or they would put the turns off.
            for worker in workers:
                worker.grant(1 - sum(x.share or 0 for x in workers))
        elif all(x.can_wait for x in busy.values()):
            return
        pipe: Any = multiprocessing.connection.wait(busy)[0]
        busy[pipe].listen()


@contextlib.contextmanager
def _pausing(workers: list[_Worker]) -> Iterator[None]:
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    try:
        time.sleep(_DRAIN_S if workers else 0)
        yield
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)


def take_turns(tasks: Mapping[str, Task], jobs: int, record: Callable[[str, Any], None]) -> None:
    """Calls `record(name, result)` for the first task, and then for the others as they get ready.

    Up to `jobs` tasks prepare at once. While one finishes the others are paused, so it has the
    machine to itself, and waits for none that is slow to prepare. Its process ends before the next
    turn, since only that gives its memory on the card back. Those that keep memory go first, so
    that the others find the card empty.
    """
    coming = itertools.starmap(_Worker, tasks.items())
    workers = [next(coming)]
    workers[0].share = 0  # To keep its place, which it gives up if it claims.
    try:
        workers.extend(itertools.islice(coming, jobs - 1))
        while workers:
            _wait_for_turns(workers)
            with _pausing([x for x in workers if not x.is_ready]):
                ready = (x for x in workers if x.is_ready)
                for worker in sorted(ready, key=lambda x: x.share is None):
                    result = worker.finish()
                    worker.close()
                    workers.remove(worker)
                    record(worker.name, result)
            workers.extend(itertools.islice(coming, jobs - len(workers)))
    finally:
        for worker in workers:
            worker.close()
