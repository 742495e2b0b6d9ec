"""Reads Amazon Kinesis streams, loses nothing, and keeps each key in order.

    with shardmux.Consumer("orders", state="billing-state") as consumer:
        for record in consumer:
            bill(record.json())

The work is done by the `shardmux` binary, which runs as a child of your program.
"""

from . import testing
from ._async_consumer import AsyncConsumer
from ._consumer import Consumer, tail
from ._errors import DataLossError, Error, Reject, SettingsError
from ._handlers import replay, run
from ._record import Record

__all__ = [
    "AsyncConsumer",
    "Consumer",
    "DataLossError",
    "Error",
    "Record",
    "Reject",
    "SettingsError",
    "replay",
    "run",
    "tail",
    "testing",
]
