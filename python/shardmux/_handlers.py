"""Calls a function for each record, on threads and in key order."""

from __future__ import annotations

import os
import queue
import signal
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from . import _protocol
from ._child import Child, logger
from ._command import Command, PathLike, Time, command_for, run_command, set_key
from ._errors import Reject
from ._record import Record

Handler = Callable[[Record], object]


class _Threads:
    """They start when they are needed. `ThreadPoolExecutor` takes no work once the main thread has ended."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="shardmux worker", daemon=True).start()

    def close(self) -> None:
        self._tasks.put(None)

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            self._idle.release()
        self.close()


class _Runner:
    def __init__(self, handler: Handler, command: Command) -> None:
        self._handler = handler
        self._child = Child(command)
        self._was_stopped = False
        self._has_ended = False
        #: What a handler has raised that is no failure of its record, such as SystemExit.
        self._fatal: BaseException | None = None

    def stop(self) -> None:
        self._was_stopped = True
        self._child.send(_protocol.stop())

    def run(self) -> None:
        threads = _Threads()
        try:
            with _stopping_on_signals(self.stop):
                while (frame := self._child.read_frame()) != b"":
                    if frame is None:
                        self._child.wait_for_output()
                    elif frame[0] == _protocol.BATCH:
                        threads.submit(partial(self._handle, *_protocol.read_batch(frame)))
        finally:
            self._child.disconnect()
            # A handler that still runs has passed drain_timeout, or its shard is lost.
            self._has_ended = True
            threads.close()
        try:
            self._child.wait_for_exit(self._was_stopped)
        finally:
            if self._fatal is not None:
                raise self._fatal

    def _handle(self, call: int, records: list[Record]) -> None:
        for index, record in enumerate(records):
            if self._has_ended:
                return
            try:
                result = self._handler(record)
            except Exception as error:  # noqa: BLE001
                logger.warning("the handler has failed on %r", record, exc_info=not isinstance(error, Reject))
                self._child.send(_protocol.failed(call, index, isinstance(error, Reject), _describe(error)))
                return
            except BaseException as error:  # noqa: BLE001
                return self._give_up(call, index, error)
            if isinstance(result, (Awaitable, Generator, AsyncGenerator)):
                problem = "the handler returned without doing its work; make it a plain function, or use AsyncConsumer"
                return self._give_up(call, index, TypeError(problem))
        self._child.send(_protocol.done(call, len(records)))

    def _give_up(self, call: int, handled: int, error: BaseException) -> None:
        """The record is not at fault, so it is handed back and no failure is counted."""
        self._fatal = self._fatal or error
        self.stop()
        self._child.send(_protocol.done(call, handled))


def _describe(error: Exception) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # noqa: BLE001
        return type(error).__name__


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal stops cleanly. The next does what it did before, so a second Ctrl-C raises KeyboardInterrupt."""
    before: dict[int, Any] = {}
    owner = os.getpid()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def on_signal(number: int, _: object) -> None:
        restore()
        if os.getpid() == owner:
            stop()
        else:
            # A process that a handler has forked has inherited this function.
            signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            before[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()


def run(
    handler: Handler,
    *streams: str,
    workers: int | None = None,
    state: PathLike | None = None,
    config: PathLike | None = None,
    start: Time | None = None,
    until: Time | None = None,
    until_caught_up: bool = False,
    **tables: Any,
) -> None:
    """Calls `handler(record)` on `workers` threads, 8 by default. The records of one key come one at a time and in order.

    If the handler raises, the record is tried again, and only its key waits. With `dmux={"sideline": {"retries": 5}}`
    that key is then parked. After SIGTERM or Ctrl-C, the calls in flight finish and this function returns.

    The other arguments are those of `Consumer`.
    """
    set_key(tables, "dmux", "size", workers)
    _Runner(handler, run_command("key", streams, state, config, start, until, until_caught_up, tables)).run()


def replay(
    handler: Handler,
    *,
    key: str | None = None,
    state: PathLike | None = None,
    config: PathLike | None = None,
    **tables: Any,
) -> None:
    """Calls `handler` for the parked records of `key`, or of all keys, and hands those keys back to the job."""
    words = ["sideline", "replay", "--yes", "--all" if key is None else f"--key={key}"]
    _Runner(handler, command_for(words, "key", config, {**tables, "state": state})).run()
