"""Run with the binary on PATH, after java/build.sh: pytest java/tests"""

import hashlib
import subprocess
import threading
import time
from pathlib import Path

import boto3
import pytest
import shardmux

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "target/java"


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def aggregate(key, *texts):
    """A KPL aggregate. Each length must be under 128, so that it takes one byte."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    message = field(1, key.encode()) + b"".join(field(3, b"\x08\x00" + field(3, text.encode())) for text in texts)
    return b"\xf3\x89\x9a\xc2" + message + hashlib.md5(message).digest()


@pytest.fixture(scope="session")
def class_path(tmp_path_factory):
    classes = tmp_path_factory.mktemp("classes")
    path = f"{classes}:{ROOT}/java/tests:{BUILT}/shardmux-kcl.jar:{BUILT}/kcl/*"
    flags = ["--release", "8", "-Xlint:all,-path,-options", "-Werror", "-proc:none", "-cp", path, "-d", classes]
    subprocess.run(["javac", *flags, *(ROOT / "java/tests").glob("*.java")], check=True)
    return path


class Jvm:
    """Recorder.java as a process."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.lines = []
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self):
        for line in self.process.stdout:
            if "/shardId-" in line.partition(" ")[0]:
                self.lines.append(line.strip())
            else:
                print("no call of a processor:", repr(line))

    def count(self, words):
        return sum(words in line for line in self.lines)

    def until(self, words, count=1, seconds=60):
        until(lambda: self.count(words) >= count, seconds)

    def calls(self):
        """By stream and shard."""
        calls = {}
        for shard, call in (line.split(" ", 1) for line in self.lines):
            calls.setdefault(shard, []).append(call)
        return calls

    def texts(self):
        return [line.split()[2] for line in self.lines if line.split()[1] == "record"]

    def stop(self):
        self.process.stdin.close()
        assert self.process.wait(120) == 0
        self.reader.join()
        return self


@pytest.fixture
def kinesis(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with shardmux.testing.local_kinesis() as endpoint:
        endpoint.client = boto3.client("kinesis")
        yield endpoint


@pytest.fixture
def java(class_path, kinesis):
    started = []

    def start(*arguments, flags=()):
        started.append(Jvm(["java", *flags, "-cp", class_path, "Recorder", *arguments]))
        return started[-1]

    yield start
    for jvm in started:
        jvm.process.kill()
        jvm.process.wait()
