from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator
from types import TracebackType
from typing import TypeVar

from ._consumer import BaseConsumer, wait_for_stop
from ._record import Record
from ._session import Batch, Session

_Self = TypeVar("_Self", bound="AsyncConsumer")

#: A loop whose body never waits lets other tasks, and Ctrl-C, have a turn this often.
_PAUSE_SECONDS = 0.005


async def _wait_for_output(session: Session) -> None:
    # It takes a while to import, and most programs never need it.
    import asyncio

    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    # A descriptor has one reader, so an older loop that still waits is woken, and finds that it is replaced.
    if session.wake is not None:
        session.wake()
    session.wake = wake = is_readable.set
    loop.add_reader(session.child.output, wake)
    try:
        await is_readable.wait()
    finally:
        if session.wake is wake:
            session.wake = None
            loop.remove_reader(session.child.output)


class AsyncConsumer(BaseConsumer):
    """As `Consumer`, with `async with` and `async for`. A wait that is cancelled has still asked for the next record."""

    async def __aenter__(self: _Self) -> _Self:  # noqa: PYI019
        session = self._start()
        try:
            while session.poll() is None and not session.is_ready and not session.has_ended:
                await _wait_for_output(session)
            if not session.is_ready:
                session.wait_for_exit()
        except BaseException:
            self._disconnect()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        import asyncio

        if session := self._disconnect():
            await asyncio.to_thread(wait_for_stop, session, error is not None)

    def __aiter__(self) -> AsyncIterator[Record]:
        return _Records(self._open_session())

    def batches(self) -> AsyncIterator[list[Record]]:
        """Lists of one shard's records. A list is acknowledged as a whole, when you ask for the next."""
        return _Batches(self._open_session())


class _Loop:
    """These are classes, since a cancelled wait would end an async generator, and `anext` could not go on with it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.loop = session.begin_loop()

    async def next_batch(self) -> Batch:
        import asyncio

        # A backlog never makes us wait, and other tasks must run too.
        await asyncio.sleep(0)
        while True:
            self.session.require(self.loop)
            batch = self.session.poll()
            if self.session.is_stopping:
                raise StopAsyncIteration
            if batch is not None:
                return batch
            if self.session.has_ended:
                self.session.wait_for_exit()
                raise StopAsyncIteration
            await _wait_for_output(self.session)


class _Records(_Loop):
    records: Iterator[Record] = iter(())
    #: Taken from `records`, but not given yet, since a pause was cancelled.
    pending: Record | None = None
    next_pause = 0.0

    def __aiter__(self) -> _Records:
        # A second `async for` over it is a new loop, which must not acknowledge the record that the first one left at.
        return _Records(self.session)

    async def __anext__(self) -> Record:
        while (record := self.pending or next(self.records, None)) is None:
            self.records = self.session.records_of(await self.next_batch(), self.loop)
        if time.monotonic() > self.next_pause:
            import asyncio

            self.pending = record
            await asyncio.sleep(0)
            self.session.require(self.loop)
            self.pending = None
            self.next_pause = time.monotonic() + _PAUSE_SECONDS
        return record


class _Batches(_Loop):
    given: Batch | None = None

    def __aiter__(self) -> _Batches:
        return _Batches(self.session)

    async def __anext__(self) -> list[Record]:
        if (given := self.given) is not None:
            self.session.require(self.loop)
            self.given = None
            given.handled = len(given.records)
            self.session.finish(given)
        self.given = batch = await self.next_batch()
        return batch.records[batch.handled :]
