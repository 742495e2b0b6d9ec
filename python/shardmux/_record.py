from __future__ import annotations

import json
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple, Protocol

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def time_of(milliseconds: int) -> datetime | None:
    """None outside the years 1 to 9999."""
    try:
        return _EPOCH + timedelta(milliseconds=milliseconds)
    except OverflowError:
        return None


class Details(Protocol):
    """All of some records but their data. Most loops never ask for it, so it is decoded only on demand."""

    @property
    def stream(self) -> str: ...
    @property
    def shard(self) -> str: ...
    def sequence_at(self, index: int, /) -> str: ...
    def subsequence_at(self, index: int, /) -> int: ...
    def key_at(self, index: int, /) -> str | None: ...
    def timestamp_at(self, index: int, /) -> datetime: ...


class _OwnDetails(NamedTuple):
    stream: str
    shard: str
    sequence: str
    subsequence: int
    key: str | None
    timestamp: datetime

    def sequence_at(self, _: int) -> str:
        return self.sequence

    def subsequence_at(self, _: int) -> int:
        return self.subsequence

    def key_at(self, _: int) -> str | None:
        return self.key

    def timestamp_at(self, _: int) -> datetime:
        return self.timestamp


class Record:
    """One record of a stream, or one part of an aggregate. For a test, build one as `Record(b"{}", key="ann")`."""

    __slots__ = ("_details", "_index", "data")

    data: bytes
    _details: Details
    _index: int

    def __init__(
        self,
        data: bytes | str = b"",
        key: str | None = None,
        stream: str = "stream",
        shard: str = "shardId-000000000000",
        sequence: str = "0",
        subsequence: int = 0,
        timestamp: datetime = _EPOCH,
    ) -> None:
        self.data = data.encode() if isinstance(data, str) else data
        self._details = _OwnDetails(stream, shard, sequence, subsequence, key, timestamp)
        self._index = 0

    @property
    def stream(self) -> str:
        return self._details.stream

    @property
    def shard(self) -> str:
        return self._details.shard

    @property
    def sequence(self) -> str:
        """With `stream`, `shard` and `subsequence`, it names the record for ever."""
        return self._details.sequence_at(self._index)

    @property
    def subsequence(self) -> int:
        """The place within an aggregate, from 0."""
        return self._details.subsequence_at(self._index)

    @property
    def key(self) -> str | None:
        """The partition key."""
        return self._details.key_at(self._index)

    @property
    def timestamp(self) -> datetime:
        """The event time, in UTC. By default that is when the record arrived."""
        return self._details.timestamp_at(self._index)

    def json(self) -> Any:
        return json.loads(self.data)

    def _fields(self) -> tuple[bytes, str | None, str, str, str, int, datetime]:
        return self.data, self.key, self.stream, self.shard, self.sequence, self.subsequence, self.timestamp

    def __reduce__(self) -> tuple[type[Record], tuple[object, ...]]:
        return Record, self._fields()

    def __eq__(self, other: object) -> bool:
        return self._fields() == other._fields() if isinstance(other, Record) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        """It leaves the data out, since records end up in logs."""
        place = f"{self.stream}/{self.shard} at {self.sequence}.{self.subsequence}"
        return f"<Record of {place}, key {self.key!r}, {len(self.data)} bytes>"
