"""Run with the binary on PATH: pytest python/tests"""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import shardmux


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def children_of(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def kinesis(tmp_path, monkeypatch):
    """It has the stream `orders`, with one shard and the records 0 to 9."""
    monkeypatch.chdir(tmp_path)
    with shardmux.testing.local_kinesis() as endpoint:
        endpoint.create_stream("orders")
        for number in range(10):
            endpoint.put("orders", number, key=f"k{number % 2}")
        yield endpoint


def consumer(**more):
    return shardmux.Consumer("orders", **{"state": "state", "until_caught_up": True, **more})


def remaining():
    with consumer() as orders:
        return [record.json() for record in orders]


@pytest.fixture
def program(kinesis):
    """Starts Python on a script, whose stdout and stdin are pipes."""
    started = []

    def start(script):
        prelude = f"import os, sys, time; sys.path.insert(0, {str(Path(shardmux.__file__).parent.parent)!r}); import shardmux\n"
        command = [sys.executable, "-u", "-c", prelude + script]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
