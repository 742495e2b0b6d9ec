"""Runs one processor under KCL itself and under shardmux. KCL takes minutes to start, so pytest runs this only by name:

pytest java/tests/against_kcl.py
"""

import json
import subprocess
from pathlib import Path

import boto3
from conftest import aggregate
from ministack_server import ministack_server

KCL_SECONDS = 600


def test_both_make_the_same_calls_and_a_move_loses_nothing(kinesis, java, monkeypatch, tmp_path):
    written = []

    def write(count):
        for _ in range(count):
            written.append(f"n{len(written)}")
            kinesis.put("orders", written[-1], key=f"k{len(written) % 20}")

    def numbered(jvm):
        return [text for text in jvm.texts() if text.startswith("n")]

    kinesis.create_stream("orders", shards=2)
    write(50)
    kinesis.put("orders", "edges")
    kinesis.put("orders", aggregate("key", "a", "checkpoint", "c"))

    with ministack_server(tmp_path) as url:
        monkeypatch.setenv("DYNAMODB_URL", url)
        kcl = java("kcl")
        ours = java("shardmux", "--stream", "orders", "--state", "compared")
        for jvm in (ours, kcl):
            jvm.until("record n", count=50, seconds=KCL_SECONDS)
        kinesis.client.split_shard(StreamName="orders", ShardToSplit="shardId-000000000000", NewStartingHashKey=str(2**126))
        write(50)
        kinesis.client.merge_shards(
            StreamName="orders", ShardToMerge="shardId-000000000003", AdjacentShardToMerge="shardId-000000000001"
        )
        write(100)
        for jvm in (ours, kcl):
            jvm.until("record n", count=200, seconds=KCL_SECONDS)
            jvm.stop()
        for shard in ours.calls() | kcl.calls():
            calls, theirs = ours.calls()[shard], kcl.calls()[shard]
            assert calls == theirs[: len(calls)], shard
            # KCL may take a lease that its shutdown has just dropped, and give it to a processor that gets no record.
            assert [call.split()[0] for call in theirs[len(calls) :]] in ([], ["initialize", "leaseLost"]), shard

        write(50)
        leases = boto3.client("dynamodb", endpoint_url=url).scan(TableName="billing", ConsistentRead=True)
    Path("leases.json").write_text(json.dumps({"Items": leases["Items"]}))
    job = ["--stream", "orders", "--state", "moved"]
    subprocess.run(["shardmux", "state", "import", "leases.json", "--yes", *job], check=True)
    moved = java("shardmux", *job)
    write(50)
    moved.until("record n", count=100)
    assert sorted(numbered(kcl) + numbered(moved.stop())) == sorted(written)
