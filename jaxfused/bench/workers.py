"""Runs tasks in processes of their own, which prepare side by side and then take turns."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from jaxfused._trees import even_parts

_CONTEXT = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.


@dataclasses.dataclass
class Room:
    """The card's memory, for tasks that would keep some while they wait. It is 1 in all."""

    left: Any = dataclasses.field(default_factory=lambda: _CONTEXT.Value("d", 1.0))
    is_held: bool = False  # By this process.

    def claim(self, share: float) -> bool:
        with self.left.get_lock():
            if share > self.left.value:
                return False
            self.left.value -= share
        self.is_held = True
        return True


# `finish = task(room)` prepares, and `finish()` gives the result. Tasks and results are pickled.
Task = Callable[[Room], Callable[[], Any]]


class Failure(NamedTuple):
    """The result of a task that raised an exception, or whose process died."""

    reason: str


def _end_with_parent() -> None:
    """A parent that is killed cannot end its children, which would keep the card's memory."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _serve(task: Task, room: Room, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        finish = task(room)
        parent.send(room.is_held)
        parent.recv()
        parent.send(finish())
    except Exception as error:
        traceback.print_exc()
        parent.send(Failure(f"{type(error).__name__}: {error}"))


class _Worker:
    def __init__(self, task: Task, room: Room) -> None:
        self._pipe, other_end = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(task, room, other_end))
        with other_end:  # Once only the child has it, its death closes the pipe.
            self._process.start()

    def answer(self) -> Any:
        """Waits for the next. The first says whether the task holds room, unless it failed."""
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
    """Calls `record(name, result)` for each task.

    Batches of up to `jobs` tasks prepare at once. Then each finishes while all the others wait,
    and its process ends before the next turn, since only that gives its memory on the card back.
    Those that hold room go first, so that the others find the card empty.
    """
    for names in even_parts(list(tasks), jobs):
        room = Room()
        with contextlib.ExitStack() as stack:
            batch = {
                name: stack.enter_context(contextlib.closing(_Worker(tasks[name], room)))
                for name in names
            }
            answers = {name: worker.answer() for name, worker in batch.items()}
            for name in sorted(batch, key=lambda name: answers[name] is False):
                answer, worker = answers[name], batch[name]
                result = answer if isinstance(answer, Failure) else worker.finish()
                worker.close()
                record(name, result)
