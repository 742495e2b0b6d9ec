import json
import subprocess
from pathlib import Path

from conftest import aggregate, until

JOB = ("shardmux", "--state", "state", "--stream", "orders")
FIRST = "shardId-000000000000"


def fill(kinesis, *texts, stream="orders"):
    kinesis.create_stream(stream)
    return [kinesis.put(stream, text) for text in texts]


def output_of(*words):
    return subprocess.run(["shardmux", *words, "--state", "state"], capture_output=True, text=True, check=False).stdout


def test_a_checkpoint_inside_an_aggregate_survives_a_killed_jvm(kinesis, java, monkeypatch):
    monkeypatch.setenv("SHARDMUX_SNAPSHOTS__INTERVAL", "1h")
    [sequence] = fill(kinesis, aggregate("key", "a", "checkpoint", "c"))
    first = java(*JOB)
    first.until("record c ")
    first.process.kill()
    until(lambda: sequence in output_of("state", "show", "--json"))
    second = java(*JOB)
    second.until("record c ")
    assert second.stop().texts() == ["c"] and second.count(f"initialize {sequence}.1 ")


def test_the_checkpointer_refuses_what_kcl_refuses_and_prepared_checkpoints(kinesis, java):
    fill(kinesis, "edges", "prepare")
    jvm = java(*JOB)
    jvm.until("prepare UnsupportedOperationException")
    assert jvm.stop().count("edges ok ok" + " IllegalArgumentException" * 6) == 1


def test_a_processor_that_has_lost_its_shard_cannot_checkpoint(kinesis, java, monkeypatch):
    monkeypatch.setenv("SHARDMUX_SNAPSHOTS__INTERVAL", "200ms")
    fill(kinesis, "a")
    first = java(*JOB, flags=["-Dlate=true"])
    first.until("record a ")
    second = java(*JOB)
    first.until("leaseLost ShutdownException")
    second.until("record a ")
    assert first.count("shutdownRequested") == 0


def test_a_blocked_or_failing_processor_holds_up_only_its_own_stream(kinesis, java, monkeypatch):
    monkeypatch.setenv("SHARDMUX_SNAPSHOTS__INTERVAL", "200ms")
    monkeypatch.setenv("SHARDMUX_DRAIN_TIMEOUT", "500ms")
    fill(kinesis, "block", stream="stuck")
    fill(kinesis, "throw", "never", stream="frail")
    fill(kinesis)
    jvm = java(*JOB, "--stream", "stuck", "--stream", "frail")
    jvm.until("record block ")
    jvm.until("record throw ", count=2)
    kinesis.put("orders", "a")
    jvm.until("record a ")
    until(lambda: "AssertionError: out of stock" in output_of("status", "--json"))
    assert "never" not in jvm.stop().texts() and jvm.count("account=null") == 0


def test_children_wait_for_a_processor_that_forgets_the_last_checkpoint(kinesis, java):
    fill(kinesis, "checkpoint")
    kinesis.client.split_shard(StreamName="orders", ShardToSplit=FIRST, NewStartingHashKey=str(2**127))
    jvm = java(*JOB, flags=["-Dforgetful=true"])
    jvm.until("shardEnded forgotten", count=2)
    assert list(jvm.stop().calls()) == [f"orders/{FIRST}"]
    assert not json.loads(output_of("state", "show", "--json"))["shards"][0]["ended"]


def test_a_properties_file_asks_for_empty_batches_and_its_executable_is_not_run(kinesis, java):
    fill(kinesis)
    lines = "streamName=orders applicationName=a retrievalMode=POLLING callProcessRecordsEvenForEmptyRecordList=true"
    Path("app.properties").write_text(
        f"{lines} executableName=absent idleTimeBetweenReadsInMillis=200".replace(" ", "\n")
    )
    jvm = java("shardmux", "--config", "app.properties")
    jvm.until("empty", count=2)
    assert jvm.stop().calls()[f"orders/{FIRST}"][-2:] == ["shutdownRequested ok", "leaseLost"]


def test_main_names_what_is_wrong_and_exits_with_2(kinesis, class_path):
    for arguments, words in [
        (["Absent"], "not on the class path"),
        (["java.lang.String"], "no ShardRecordProcessorFactory"),
        (["Recorder", "--steam", "orders"], "--steam"),
    ]:
        command = ["java", "-cp", class_path, "shardmux.kcl.Main", *arguments]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        assert ended.returncode == 2 and words in ended.stderr


def test_system_exit_in_a_processor_does_not_wait_for_that_processor(kinesis, java, monkeypatch):
    monkeypatch.setenv("SHARDMUX_DRAIN_TIMEOUT", "10m")
    fill(kinesis, "exit")
    assert java(*JOB).process.wait(60) == 7
