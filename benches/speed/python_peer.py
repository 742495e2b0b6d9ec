"""A loop that touches each record's bytes, over one of three libraries. It prints the marks that peers.rs explains."""

import asyncio
import os
import sys
from collections.abc import Iterable, Iterator

LIBRARY, RECORDS = sys.argv[1], int(sys.argv[2])
MARKS = frozenset((1, RECORDS // 2, RECORDS))


def mark(seen: int) -> None:
    print(seen, flush=True)
    if seen == RECORDS:
        sys.stdin.read()
        os._exit(0)


def with_shardmux() -> None:
    import shardmux

    with shardmux.Consumer("orders", state="state", source={"poll_interval": "0s"}) as consumer:
        for seen, record in enumerate(consumer, 1):
            if record.data[-1] and seen in MARKS:
                mark(seen)


def with_boto3() -> None:
    import boto3

    client = boto3.client("kinesis")

    def pages() -> Iterator[Iterable[dict[str, bytes]]]:
        shards = [shard["ShardId"] for shard in client.list_shards(StreamName="orders")["Shards"]]
        starts = [
            client.get_shard_iterator(StreamName="orders", ShardId=shard, ShardIteratorType="TRIM_HORIZON")
            for shard in shards
        ]
        iterators = [start["ShardIterator"] for start in starts]
        while True:
            for index, iterator in enumerate(iterators):
                page = client.get_records(ShardIterator=iterator)
                iterators[index] = page["NextShardIterator"]
                yield page["Records"]

    seen = 0
    for page in pages():
        for record in page:
            seen += 1
            if record["Data"][-1] and seen in MARKS:
                mark(seen)


async def with_async_kinesis() -> None:
    from kinesis import Consumer, StringProcessor

    seen = 0
    options = {
        "processor": StringProcessor(),
        "shard_fetch_rate": 1000,
        "sleep_time_no_records": 0.01,
        "use_list_shards": True,
    }
    async with Consumer("orders", endpoint_url=os.environ["AWS_ENDPOINT_URL"], **options) as consumer:
        while True:
            async for text in consumer:
                seen += 1
                if text[-1] and seen in MARKS:
                    mark(seen)


if LIBRARY == "shardmux":
    with_shardmux()
elif LIBRARY == "boto3":
    with_boto3()
else:
    asyncio.run(with_async_kinesis())
