"""MiniStack on loopback, for its Iceberg catalog, S3 and DynamoDB. As a program, it prints its URL and ends with stdin."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def ministack_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "BIND_HOST": "127.0.0.1",
        "MINISTACK_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        # With a Docker daemon it would remove the containers of other MiniStacks.
        "DOCKER_HOST": f"unix://{folder}/none",
        "TMPDIR": str(folder),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with open(f"{folder}/ministack.log", "wb") as log:
        server = subprocess.Popen([sys.executable, "-m", "ministack"], env=variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not is_listening(port):
            assert time.monotonic() < deadline, "MiniStack did not start"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ministack_server(scratch) as url:
        print(url, flush=True)
        sys.stdin.read()
