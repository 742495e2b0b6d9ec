"""A Kinesis endpoint for your own tests. It needs no AWS account and no Docker."""

from __future__ import annotations

import base64
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._child import start
from ._errors import Error


class LocalKinesis:
    """Its streams are in memory. For anything else, such as a split, use boto3."""

    def __init__(self, url: str) -> None:
        self.url = url

    def create_stream(self, name: str, shards: int = 1) -> None:
        self._call("CreateStream", StreamName=name, ShardCount=shards)

    def put(self, stream: str, data: object, key: str = "key") -> str:
        """Gives the record's sequence number. Bytes and text go as they are, and anything else as JSON."""
        if not isinstance(data, (bytes, bytearray, memoryview)):
            data = (data if isinstance(data, str) else json.dumps(data)).encode()
        reply = self._call("PutRecord", StreamName=stream, PartitionKey=key, Data=base64.b64encode(data).decode())
        return str(reply["SequenceNumber"])

    def _call(self, operation: str, **request: object) -> Any:
        # It takes a while to import, and only tests need it.
        from http.client import HTTPConnection

        headers = {
            "Content-Type": "application/x-amz-json-1.1",
            "X-Amz-Target": f"Kinesis_20131202.{operation}",
            # The endpoint wants to know the key and the region, and checks no signature.
            "Authorization": "AWS4-HMAC-SHA256 Credential=test/19700101/us-east-1/kinesis/aws4_request",
        }
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=30)
        try:
            connection.request("POST", "/", json.dumps(request), headers)
            reply = connection.getresponse()
            body = reply.read()
        finally:
            connection.close()
        if reply.status != 200:
            raise Error(f"{operation} has failed: {body.decode(errors='replace')}")
        return json.loads(body)


def _set_variables(variables: dict[str, str | None]) -> dict[str, str | None]:
    """None unsets one. Gives the values that they had."""
    before = {name: os.environ.pop(name, None) for name in variables}
    os.environ.update({name: value for name, value in variables.items() if value is not None})
    # boto3 keeps the first credentials that it has found.
    if (boto3 := sys.modules.get("boto3")) is not None:
        vars(boto3)["DEFAULT_SESSION"] = None
    return before


def _variables_for(url: str) -> dict[str, str | None]:
    """With these, no call can reach AWS with your own credentials."""
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_KINESIS": url,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_SESSION_TOKEN": None,
        "AWS_SECURITY_TOKEN": None,
        "AWS_PROFILE": None,
        "AWS_DEFAULT_PROFILE": None,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
    }


@contextmanager
def local_kinesis() -> Iterator[LocalKinesis]:
    """Starts an empty endpoint on loopback. Within the block, consumers and new boto3 clients use it, with dummy keys."""
    process, stdin = start(["local-kinesis"], {}, subprocess.PIPE)
    with process:
        assert process.stdout is not None and process.stderr is not None
        try:
            url = process.stdout.readline().decode().strip()
            if not url:
                raise Error(f"the endpoint did not start: {process.stderr.read().decode(errors='replace')}")
            before = _set_variables(_variables_for(url))
            try:
                yield LocalKinesis(url)
            finally:
                _set_variables(before)
        finally:
            stdin.close()
