"""What the two consumers share: which batch a loop is in, and what of it is acknowledged. Nothing here waits."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from . import _protocol
from ._child import Child
from ._command import Command
from ._errors import Error
from ._record import Record

#: A program that is killed repeats at most what it has handled in this time.
_PROGRESS_SECONDS = 0.1
#: After this long, a loop hands the rest of its batch back, so that other shards and handovers get their turn.
_TURN_SECONDS = 1.0


class Batch:
    __slots__ = ("call", "deadline", "handled", "is_overdue", "records", "reported")

    def __init__(self, call: int, records: list[Record]) -> None:
        self.call = call
        self.records = records
        self.deadline = time.monotonic() + _TURN_SECONDS
        self.is_overdue = False
        self.handled = 0
        self.reported = 0


def _report_progress(reference: weakref.ref[Session], closed: threading.Event) -> None:
    """A write for each record would cost more than the record. It holds the session weakly, so that one can be dropped."""
    while not closed.wait(_PROGRESS_SECONDS):
        if (session := reference()) is None:
            return
        session.report_progress()
        del session


class Session:
    def __init__(self, command: Command) -> None:
        self.child = Child(command)
        self.is_ready = False
        #: shardmux has closed its output.
        self.has_ended = False
        self.is_stopping = False
        #: Only the newest loop may go on.
        self.loop: object = None
        #: Ends the wait of the task that waits for output, if any.
        self.wake: Callable[[], None] | None = None
        self._batch: Batch | None = None
        self._is_reading = False
        self._closed = threading.Event()
        self._reporting = threading.Lock()
        arguments = (weakref.ref(self), self._closed)
        threading.Thread(target=_report_progress, args=arguments, name="shardmux progress", daemon=True).start()
        _sessions.add(self)

    def begin_loop(self) -> object:
        self.loop = loop = object()
        self.require(loop)
        return loop

    def stop(self) -> None:
        """A signal handler may call it, so it takes no lock that its own thread could hold."""
        self.is_stopping = True
        if (batch := self._batch) is not None:
            batch.is_overdue = True
        # shardmux then exits, which ends a wait for its output.
        self.child.send(_protocol.stop())

    def require(self, loop: object) -> None:
        if not self.child.is_ours():
            raise Error("a consumer cannot be used in a forked process; create one there")
        if self._closed.is_set():
            raise Error("the consumer is closed; loop inside its `with` block")
        if self.loop is not loop:
            raise Error("a newer loop has taken this consumer over")

    def poll(self) -> Batch | None:
        """The batch with the next record. None if shardmux has ended, or its output must be waited for."""
        if self._is_reading:
            raise Error("an interrupt has cut a read short; leave the `with` block, and open the consumer again")
        # An interrupt may strike between any two steps, and bytes that are lost would shift all later frames.
        self._is_reading = True
        while self._batch is None and not self.has_ended and (frame := self.child.read_frame()) is not None:
            if not frame:
                self.has_ended = True
            elif frame[0] == _protocol.BATCH:
                self._batch = Batch(*_protocol.read_batch(frame))
                self.is_ready = True
            elif frame[0] == _protocol.READY:
                self.is_ready = True
        self._is_reading = False
        if self._batch is not None and self._batch.handled == len(self._batch.records):
            self.finish(self._batch)
        return self._batch

    def records_of(self, batch: Batch, loop: object) -> Iterator[Record]:
        """Each counts as handled once the next is asked for."""
        handled = batch.handled
        for record in batch.records[handled:]:
            yield record
            if self.loop is not loop:
                self.require(loop)
            batch.handled = handled = handled + 1
            if batch.is_overdue:
                break
        self.finish(batch)

    def finish(self, batch: Batch) -> None:
        """Ends the batch's call. shardmux sends the records that are not handled again."""
        with self._reporting:
            self._is_reading = True
            self._batch = None
            self.child.send(_protocol.done(batch.call, batch.handled))
            self._is_reading = False

    def report_progress(self) -> None:
        with self._reporting:
            if (batch := self._batch) is None:
                return
            if time.monotonic() > batch.deadline:
                batch.is_overdue = True
            if (handled := batch.handled) > batch.reported:
                batch.reported = handled
                self.child.send(_protocol.progress(batch.call, handled))

    def disconnect(self) -> None:
        self.loop = None
        if self.child.is_ours():
            self._closed.set()
            self.report_progress()
            self.child.disconnect()

    def wait_for_exit(self) -> None:
        """Raises what shardmux has failed with."""
        if self.child.is_ours():
            self.child.wait_for_exit(was_stopped=self.is_stopping or not self.has_ended)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _end_inherited_loops() -> None:
    for session in list(_sessions):
        session.loop = None


os.register_at_fork(after_in_child=_end_inherited_loops)
