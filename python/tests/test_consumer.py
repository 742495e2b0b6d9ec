import asyncio
import gzip
import logging
import pickle
import threading
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
import shardmux
from conftest import consumer, remaining, until


def test_only_asking_for_the_next_record_acknowledges_one(kinesis):
    with pytest.raises(ZeroDivisionError), consumer() as orders:
        for record in orders:
            if record.json() == 3:
                break
        assert next(iter(orders)).json() == 3
        assert next(orders.batches())[0].json() == 3
        for record in orders:
            1 / (record.json() - 5)
    assert remaining() == [5, 6, 7, 8, 9]
    assert remaining() == []


def test_a_second_loop_over_one_iterator_begins_where_the_first_has_failed(kinesis):
    with consumer() as orders:
        for iterator in (iter(orders), orders.batches()):
            for _ in range(3):
                with pytest.raises(ZeroDivisionError):
                    for _ in iterator:
                        raise ZeroDivisionError
    assert remaining() == list(range(10))


def test_stop_finishes_the_record_in_hand_and_ends_a_quiet_wait(kinesis):
    with consumer(until_caught_up=False) as orders:
        for record in orders:
            if record.json() == 3:
                orders.stop()
    assert remaining() == [4, 5, 6, 7, 8, 9]
    with consumer(until_caught_up=False) as orders:
        threading.Thread(target=orders.stop).start()
        assert list(orders) == []


def test_a_new_async_loop_replaces_one_that_waits(kinesis):
    async def main():
        async with shardmux.AsyncConsumer("orders", state="state") as orders:
            old = asyncio.ensure_future(anext(aiter(orders)))
            while orders._session.wake is None:
                await asyncio.sleep(0)
            new = asyncio.ensure_future(anext(aiter(orders)))
            with pytest.raises(shardmux.Error, match="newer loop"):
                await old
            kinesis.put("orders", "late")
            assert (await new).data == b"late"

    remaining()
    asyncio.run(asyncio.wait_for(main(), 60))


def test_an_old_loop_cannot_acknowledge_anything(kinesis):
    with consumer() as orders:
        old = iter(orders)
        next(old)
        next(iter(orders))
        with pytest.raises(shardmux.Error, match="newer loop"):
            next(old)
    with pytest.raises(shardmux.Error, match="`with` block"):
        next(iter(orders))
    assert remaining() == list(range(10))


def test_a_slow_loop_takes_turns_among_shards_and_keeps_their_order(kinesis, monkeypatch):
    monkeypatch.setattr("shardmux._session._TURN_SECONDS", 0)
    kinesis.create_stream("wide", shards=2)
    for number in range(60):
        kinesis.put("wide", number, key=str(number))
    seen = []
    with shardmux.Consumer("wide", state="wide", until_caught_up=True) as records:
        for record in records:
            seen.append((record.shard, record.json()))
            if len(seen) < 12:
                until(lambda: records._session._batch.is_overdue)
    assert len({shard for shard, _ in seen[:12]}) == 2
    assert sorted(seen, key=lambda pair: pair[0]) == sorted(set(seen)) and len(seen) == 60


def test_arguments_win_over_the_file_and_leave_the_rest_of_it(kinesis):
    kinesis.create_stream("packed")
    for state in ("paid", "open"):
        kinesis.put("packed", gzip.compress(b'{"state": "%s"}' % state.encode()))
    Path("job.toml").write_text('state = "packed"\n[source]\nstreams = ["orders"]\ndecode = ["gzip"]\n')
    source = {
        "filter": [{"data": {"state": ["paid", None]}}],
        "poll_interval": timedelta(milliseconds=20),
        "consumer": None,
    }
    start = datetime.now(timezone.utc) - timedelta(minutes=1)
    with shardmux.Consumer(
        "packed", config=Path("job.toml"), start=start, until_caught_up=True, source=source
    ) as records:
        assert [record.json() for record in records] == [{"state": "paid"}]


def test_latest_is_fixed_once_the_consumer_is_open(kinesis):
    with consumer(start="latest", until_caught_up=False, source={"consumer": "fan-out"}) as orders:
        kinesis.put("orders", "new")
        assert b"new" in (record.data for record in orders)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"source": {"pol_interval": "1s"}}, shardmux.SettingsError, "did you mean `poll_interval`"),
        ({"state": None}, shardmux.SettingsError, "state: is needed"),
        ({"sink": {"type": "null"}}, shardmux.SettingsError, "your program is the sink"),
        ({"start": datetime.fromisoformat("2026-01-01")}, shardmux.SettingsError, "no zone"),
        ({"start": "1h", "source": {"from": "2h"}}, shardmux.SettingsError, "given twice"),
        ({"config": "missing.toml"}, shardmux.SettingsError, "missing.toml"),
    ],
)
def test_a_slip_raises_with_its_cause(kinesis, arguments, error, words):
    with pytest.raises(error, match=words), consumer(**arguments):
        pytest.fail("the consumer has opened")


def test_a_missing_stream_is_an_error_and_is_logged(kinesis, caplog):
    with pytest.raises(shardmux.Error, match="refunds"), shardmux.Consumer("refunds", state="state"):
        pytest.fail("the consumer has opened")
    assert [entry.levelno for entry in caplog.records if "refunds" in entry.message] == [logging.ERROR]


def test_a_stream_that_was_created_again_is_data_loss(kinesis):
    remaining()
    first = kinesis._call("DescribeStreamSummary", StreamName="orders")

    def is_recreated():
        kinesis._call("DeleteStream", StreamName="orders")
        kinesis.create_stream("orders")
        return kinesis._call("DescribeStreamSummary", StreamName="orders") != first

    until(is_recreated)
    with pytest.raises(shardmux.DataLossError):
        remaining()


def test_a_record_pickles_without_its_batch_and_can_be_built_by_hand(kinesis):
    record = list(shardmux.tail("orders", start="trim-horizon", until_caught_up=True))[3]
    by_hand = shardmux.Record(b"3", "k1", "orders", record.shard, record.sequence, timestamp=record.timestamp)
    assert pickle.loads(pickle.dumps(record)) == record == by_hand != shardmux.Record(b"3")
    assert len(pickle.dumps(record)) < 400
    assert list(Path().iterdir()) == []


def test_an_async_iterator_goes_on_after_a_cancelled_wait(kinesis):
    async def read():
        async with shardmux.AsyncConsumer("orders", state="state") as orders:
            records = aiter(orders)
            numbers = [(await anext(records)).json() for _ in range(10)]
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(records), 0.01)
            kinesis.put("orders", 10)
            numbers.append((await anext(records)).json())
            async for batch in orders.batches():
                return numbers, [record.json() for record in batch]

    assert asyncio.run(read()) == (list(range(11)), [10])
    assert remaining() == [10]
