import sys

import pytest
import shardmux
from conftest import remaining


def test_a_rejected_key_is_parked_and_replayed_in_order(kinesis):
    handled = []

    def handle(record):
        if record.json() == 3:
            raise shardmux.Reject("out of stock")
        handled.append(record.json())

    dmux = {"sideline": {}, "batch_size": 4, "batch_per_key": 0}
    shardmux.run(handle, "orders", state="state", until_caught_up=True, dmux=dmux)
    assert sorted(handled) == [0, 1, 2, 4, 6, 8]
    replayed = []
    shardmux.replay(lambda record: replayed.append(record.json()), state="state")
    assert replayed == [3, 5, 7, 9]


def test_a_handler_that_has_not_done_its_work_acknowledges_nothing(kinesis):
    def generator(record):
        yield record

    with pytest.raises(TypeError, match="plain function"):
        shardmux.run(generator, "orders", state="state", dmux={"sideline": {"retries": 1}})
    with pytest.raises(SystemExit):
        shardmux.run(lambda _: sys.exit(3), "orders", state="state")
    assert remaining() == list(range(10))
