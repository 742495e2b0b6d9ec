"""A Kinesis endpoint and a MiniStack on loopback. Run with: SHARDMUX=BINARY pytest tests/iceberg"""

import json
import os
import subprocess
import time
import urllib.request
import uuid

import boto3
import duckdb
import pytest
from duckdb_extensions import import_extension
from ministack_server import ministack_server
from pyiceberg.catalog.rest import RestCatalog

BINARY = os.path.abspath(os.environ.pop("SHARDMUX", "target/debug/shardmux"))
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


@pytest.fixture(scope="session")
def ministack(tmp_path_factory):
    with ministack_server(tmp_path_factory.mktemp("ministack")) as url:
        yield url


class Lake:
    """The stream `orders`, and a catalog with an empty namespace `shop`."""

    def __init__(self, folder, kinesis_url, ministack):
        self.folder, self.running = folder, []
        self.variables = os.environ | {"AWS_ENDPOINT_URL": kinesis_url, "AWS_ENDPOINT_URL_S3": ministack}
        self.kinesis = boto3.client("kinesis", endpoint_url=kinesis_url)
        self.kinesis.create_stream(StreamName="orders", ShardCount=2)
        self.s3 = boto3.client("s3", endpoint_url=ministack)
        self.s3_properties = {"s3.endpoint": ministack, "s3.region": "us-east-1"}
        self.name = f"lake{uuid.uuid4().hex[:8]}"
        signature = {"Authorization": "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/s3tables/aws4_request"}
        body = json.dumps({"name": self.name}).encode()
        with urllib.request.urlopen(
            urllib.request.Request(f"{ministack}/buckets", body, signature, method="PUT")
        ) as reply:
            warehouse = json.load(reply)["arn"]
        self.catalog = RestCatalog("lake", uri=f"{ministack}/iceberg", warehouse=warehouse, **self.s3_properties)
        self.catalog.create_namespace("shop")
        self.rest = {
            "catalog": f"{ministack}/iceberg",
            "warehouse": warehouse,
            "sigv4": "s3tables",
            "table": "shop.orders",
        }

    def put(self, *records):
        for number, record in enumerate(records):
            self.kinesis.put_record(StreamName="orders", PartitionKey=f"k{number % 7}", Data=json.dumps(record))

    def start(self, sink, *flags):
        settings = {"state": "state", "source": {"streams": ["orders"], "poll_interval": "10ms"}}
        (self.folder / "job.json").write_text(json.dumps(settings | {"sink": {"type": "iceberg", **sink}}))
        command = [BINARY, "run", "--config", "job.json", *flags]
        self.running.append(subprocess.Popen(command, cwd=self.folder, env=self.variables))
        return self.running[-1]

    def catch_up(self, sink):
        assert self.start(sink, "--until-caught-up").wait(120) == 0


@pytest.fixture
def lake(tmp_path, ministack):
    with subprocess.Popen(
        [BINARY, "local-kinesis"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as kinesis:
        made = Lake(tmp_path, kinesis.stdout.readline().strip(), ministack)
        yield made
        for process in made.running:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def duck():
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "httpfs", "iceberg"):
        import_extension(name, con=database)
        database.load_extension(name)
    return database
