"""Runs tasks in processes of their own, which prepare side by side and then take turns."""

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# `finish = task()` prepares, and `finish()` gives the result. Tasks and results are pickled.
Task = Callable[[], Callable[[], Any]]


class Failure(NamedTuple):
    """The result of a task that raised an exception, or whose process died."""

    reason: str


def _end_with_parent() -> None:
    """A parent that is killed cannot end its children, which would keep the card's memory."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _serve(task: Task, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        finish = task()
        parent.send(None)
        parent.recv()
        parent.send(finish())
    except Exception as error:
        traceback.print_exc()
        parent.send(Failure(f"{type(error).__name__}: {error}"))


class _Worker:
    def __init__(self, task: Task) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(task, other_end))
        with other_end:  # Once only the child has it, its death closes the pipe.
            self._process.start()

    def answer(self) -> Any:
        """Waits for the next. The first is None, unless the task failed to prepare."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Failure(f"its process ended with status {self._process.exitcode}")

    def finish(self) -> Any:
        with contextlib.suppress(ConnectionError):  # If it has died, the answer says so.
            self._pipe.send(None)
        return self.answer()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def take_turns(tasks: Mapping[str, Task], jobs: int, record: Callable[[str, Any], None]) -> None:
    """Calls `record(name, result)` for each task, in order.

    Batches of `jobs` tasks prepare at once. Then each finishes while all the others wait, and its
    process ends before the next turn, since only that gives its memory on the card back.
    """
    names = list(tasks)
    for start in range(0, len(names), jobs):
        with contextlib.ExitStack() as stack:
            batch = {
                name: stack.enter_context(contextlib.closing(_Worker(tasks[name])))
                for name in names[start : start + jobs]
            }
            failures = {name: worker.answer() for name, worker in batch.items()}
            for name, worker in batch.items():
                result = failures[name] or worker.finish()
                worker.close()
                record(name, result)
