"""The frames of the client protocol. docs/client-protocol.md describes them."""

from __future__ import annotations

import os
import struct
from datetime import datetime
from itertools import chain

from ._errors import Error
from ._record import Record, time_of

VERSION = 1
HELLO, READY, BATCH = b"HRB"
_LARGEST_FRAME = 256 << 20
_LONGEST_MESSAGE = 2000
_HAS_KEY = 1

_U32 = struct.Struct("<I")
_I64 = struct.Struct("<q")
_BATCH_HEADER = struct.Struct("<xQQqBI")


def _frame(kind: bytes, body: bytes) -> bytes:
    return _U32.pack(1 + len(body)) + kind + body


def hello() -> bytes:
    return _frame(b"H", _U32.pack(VERSION))


def progress(call: int, handled: int) -> bytes:
    return _frame(b"P", struct.pack("<QI", call, handled))


def done(call: int, handled: int) -> bytes:
    return _frame(b"D", struct.pack("<QI", call, handled))


def failed(call: int, handled: int, is_rejection: bool, message: str) -> bytes:
    text = message.encode(errors="replace")[:_LONGEST_MESSAGE]
    return _frame(b"F", struct.pack("<QIBI", call, handled, is_rejection, len(text)) + text)


def stop() -> bytes:
    return _frame(b"S", b"")


class _Columns:
    """A batch up to its data. Records keep only this part alive."""

    def __init__(self, frame: bytes, count: int) -> None:
        self.stream, at = self._text_at(frame, _BATCH_HEADER.size)
        self.shard, at = self._text_at(frame, at)
        self._count = count
        self._timestamps = at
        self._arrivals = at + 8 * count
        self._subsequences = at + 16 * count
        self._flags = at + 20 * count
        self._sequences = at + 21 * count
        self._keys = self._after_strings(frame, self._sequences)
        self.size = self._after_strings(frame, self._keys)
        self._bytes = frame[: self.size]

    @staticmethod
    def _text_at(frame: bytes, at: int) -> tuple[str, int]:
        end = at + 4 + _U32.unpack_from(frame, at)[0]
        return frame[at + 4 : end].decode(), end

    def _after_strings(self, frame: bytes, at: int) -> int:
        first = at + 4 * self._count
        return first + int(_U32.unpack_from(frame, first - 4)[0])

    def _string(self, column: int, index: int) -> str:
        first = column + 4 * self._count
        start = _U32.unpack_from(self._bytes, column + 4 * index - 4)[0] if index else 0
        end = _U32.unpack_from(self._bytes, column + 4 * index)[0]
        return self._bytes[first + start : first + end].decode()

    def sequence_at(self, index: int) -> str:
        return self._string(self._sequences, index)

    def subsequence_at(self, index: int) -> int:
        return int(_U32.unpack_from(self._bytes, self._subsequences + 4 * index)[0])

    def key_at(self, index: int) -> str | None:
        return self._string(self._keys, index) if self._bytes[self._flags + index] & _HAS_KEY else None

    def timestamp_at(self, index: int) -> datetime:
        """An event time that Python cannot hold gives way to the arrival time."""
        for column in (self._timestamps, self._arrivals):
            if time := time_of(_I64.unpack_from(self._bytes, column + 8 * index)[0]):
                return time
        raise Error("the record's arrival time is out of range")


def read_batch(frame: bytes) -> tuple[int, list[Record]]:
    """Gives the call's id and its records."""
    call, _session, _lag, _is_shard_end, count = _BATCH_HEADER.unpack_from(frame)
    columns = _Columns(frame, count)
    ends = struct.unpack_from(f"<{count}I", frame, columns.size)
    all_data = frame[columns.size + 4 * count :]
    records = []
    new = Record.__new__
    for index, start, end in zip(range(count), chain((0,), ends), ends):
        record = new(Record)
        record.data = all_data[start:end]
        record._details = columns
        record._index = index
        records.append(record)
    return call, records


class FrameReader:
    """Reads frames from a pipe that does not block. A frame that is half read stays here, so any wait can be cancelled."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._pieces: list[bytes] = []
        self._missing = _U32.size
        self._has_length = False

    def read(self) -> bytes | None:
        """A frame without its length. It is empty at the end of the pipe, and None if more must come first."""
        while True:
            try:
                piece = os.read(self._pipe, min(self._missing, 1 << 20))
            except BlockingIOError:
                return None
            if not piece:
                return b""
            self._pieces.append(piece)
            self._missing -= len(piece)
            if self._missing:
                continue
            whole = b"".join(self._pieces)
            self._pieces = []
            self._has_length = not self._has_length
            if not self._has_length:
                self._missing = _U32.size
                return whole
            self._missing = _U32.unpack(whole)[0]
            if not 0 < self._missing <= _LARGEST_FRAME:
                raise Error("the shardmux binary does not speak the client protocol; is it of the same release?")
