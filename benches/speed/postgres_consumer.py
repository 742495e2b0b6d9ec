"""What a team writes without shardmux: boto3 and psycopg, with the position in the rows' transaction.

Arguments: the database's URL, `record` or `page` for what one commit holds, and how many records to store.
"""

import json
import sys
from typing import Any

import boto3
import psycopg

INSERT = 'INSERT INTO orders (_sequence, _shard, "order", status, cents) VALUES (%s, %s, %s, %s, %s)'
MOVE = "INSERT INTO positions VALUES (%s, %s) ON CONFLICT (shard) DO UPDATE SET sequence = excluded.sequence"


def row_of(shard: str, record: dict[str, Any]) -> tuple[Any, ...]:
    data = json.loads(record["Data"])
    return record["SequenceNumber"], shard, data["order"], data["status"], data["cents"]


def main(url: str, unit: str, wanted: int) -> None:
    kinesis = boto3.client("kinesis", region_name="us-east-1")
    with psycopg.connect(url) as connection, connection.cursor() as cursor:
        for listed in kinesis.list_shards(StreamName="orders")["Shards"]:
            shard = listed["ShardId"]
            reply = kinesis.get_shard_iterator(StreamName="orders", ShardId=shard, ShardIteratorType="TRIM_HORIZON")
            iterator = reply["ShardIterator"]
            while iterator and wanted > 0:
                reply = kinesis.get_records(ShardIterator=iterator, Limit=min(wanted, 10_000))
                rows = [row_of(shard, record) for record in reply["Records"][:wanted]]
                for group in [[row] for row in rows] if unit == "record" else [rows]:
                    cursor.executemany(INSERT, group)
                    cursor.execute(MOVE, (shard, group[-1][0]))
                    connection.commit()
                wanted -= len(rows)
                iterator = reply.get("NextShardIterator")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
