from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from types import TracebackType
from typing import Any, Generic, TypeVar

from ._command import Command, PathLike, Time, run_command
from ._errors import Error
from ._record import Record
from ._session import Batch, Session

_Self = TypeVar("_Self", bound="Consumer")
_Item = TypeVar("_Item")


class _Loop(chain, Generic[_Item]):  # type: ignore[type-arg]
    """A second `for` over it is a new loop, which must not acknowledge the record that the first one left at.

    It inherits from `chain`, whose `__next__` costs far less than one in Python.
    """

    _begin: Callable[[], Iterator[_Item]]

    def __new__(cls, begin: Callable[[], Iterator[_Item]]) -> _Loop[_Item]:
        loop = super().__new__(cls, begin())
        loop._begin = begin
        return loop

    def __iter__(self) -> _Loop[_Item]:
        return _Loop(self._begin)


class BaseConsumer:
    def __init__(
        self,
        *streams: str,
        state: PathLike | None = None,
        config: PathLike | None = None,
        start: Time | None = None,
        until: Time | None = None,
        until_caught_up: bool = False,
        **tables: Any,
    ) -> None:
        """
        Args:
            streams: Names or ARNs.
            state: Where the positions are kept: a folder, or `s3://bucket/prefix`. It may come from `config`.
            config: A settings file. All other arguments win over it.
            start: Where a new job starts: "trim-horizon", which is the default, "latest", a time, or "2h" for so long ago.
            until: End the loop once all that arrived before this time is handled.
            until_caught_up: End the loop once all that is in the stream now is handled.
            tables: Any other setting, such as `source={"decode": ["gzip"]}`. Also `region`, `profile` and `endpoint_url`.
        """
        self._command = run_command("shard", streams, state, config, start, until, until_caught_up, tables)
        self._session: Session | None = None

    def stop(self) -> None:
        """Ends the loop once the record in hand is done. Call it in the loop, in a signal handler or on another thread."""
        if (session := self._session) is not None:
            session.stop()

    def _start(self) -> Session:
        if self._session is not None:
            raise Error("the consumer is open already")
        self._session = Session(self._command)
        return self._session

    def _open_session(self) -> Session:
        if self._session is None:
            raise Error("the consumer is not open; loop inside its `with` block")
        return self._session

    def _disconnect(self) -> Session | None:
        session, self._session = self._session, None
        if session is not None:
            session.disconnect()
        return session


def wait_for_stop(session: Session, has_raised: bool) -> None:
    """A failure at the stop must not hide the program's own exception. It is in the log either way."""
    with suppress(*([Error] if has_raised or (session.has_ended and not session.is_stopping) else [])):
        session.wait_for_exit()


class Consumer(BaseConsumer):
    """Gives each shard's records in order.

    A record is acknowledged when you ask for the next one, and never by leaving the loop. So after an exception, a
    `break` or a crash, it comes again.
    """

    def __enter__(self: _Self) -> _Self:  # noqa: PYI019
        session = self._start()
        try:
            while session.poll() is None and not session.is_ready and not session.has_ended:
                session.child.wait_for_output()
            if not session.is_ready:
                session.wait_for_exit()
        except BaseException:
            self._disconnect()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if session := self._disconnect():
            wait_for_stop(session, has_raised=error is not None)

    def __iter__(self) -> Iterator[Record]:
        return _Loop(self._records)

    def batches(self) -> Iterator[list[Record]]:
        """Lists of one shard's records. A list is acknowledged as a whole, when you ask for the next."""
        return _Loop(self._batches)

    def _records(self) -> Iterator[Record]:
        session = self._open_session()
        loop = session.begin_loop()
        while batch := self._next_batch(session, loop):
            yield from session.records_of(batch, loop)

    def _batches(self) -> Iterator[list[Record]]:
        session = self._open_session()
        loop = session.begin_loop()
        while batch := self._next_batch(session, loop):
            yield batch.records[batch.handled :]
            session.require(loop)
            batch.handled = len(batch.records)
            session.finish(batch)

    @staticmethod
    def _next_batch(session: Session, loop: object) -> Batch | None:
        while True:
            session.require(loop)
            batch = session.poll()
            if session.is_stopping:
                return None
            if batch is not None:
                return batch
            if session.has_ended:
                session.wait_for_exit()
                return None
            session.child.wait_for_output()


class _Tail(Consumer):
    def __init__(self, command: Command) -> None:
        self._command = command
        self._session = None


def tail(
    *streams: str,
    start: Time = "latest",
    until: Time | None = None,
    until_caught_up: bool = False,
    config: PathLike | None = None,
    **tables: Any,
) -> Iterator[Record]:
    """Gives records without keeping any state, so each call begins at `start`. The arguments are those of `Consumer`."""
    with _Tail(
        run_command("shard", streams, None, config, start, until, until_caught_up, tables, keeps_state=False)
    ) as consumer:
        yield from consumer
