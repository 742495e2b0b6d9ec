"""Starts LocalStack so that it neither listens nor connects beyond loopback.

Usage: launch.py FIRST_KINESIS_PORT DYNALITE_CLI
"""

import functools
import itertools
import os
import sys
from typing import Any

LOOPBACK = "127.0.0.1"


def refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in {"socket.connect", "socket.sendto"}:
        host = arguments[1][0]
    else:
        return
    if host not in {LOOPBACK, "::1", "localhost"}:
        raise OSError(f"{host} is not a loopback address")


def bind_gateway_to_loopback() -> None:
    """The gateway ignores the host in GATEWAY_LISTEN."""
    from twisted.internet import endpoints

    endpoints.TCP4ServerEndpoint = functools.partial(endpoints.TCP4ServerEndpoint, interface=LOOPBACK)


def fix_kinesis_ports(first: int) -> None:
    from localstack.services.kinesis import kinesis_mock_server

    kinesis_mock_server.get_free_tcp_port = itertools.count(first).__next__


def keep_s3_in_own_folder() -> None:
    """Its default folder is shared by all users of the machine."""
    from localstack.services.s3 import provider

    provider.DEFAULT_S3_TMP_DIR = os.path.join(os.environ["TMPDIR"], "s3")


def store_tables_in_dynalite(cli: str) -> None:
    """The stock table store is downloaded at run time. The streams are still LocalStack's own."""
    from localstack.services.dynamodb import server

    def start_thread(self: Any) -> Any:
        command = ["node", cli, "--host", LOOPBACK, "--port", str(self.port), "--createTableMs", "0"]
        thread = server.ShellCommandThread(command, name="dynalite")
        server.TMP_THREADS.append(thread)
        thread.start()
        return thread

    server.DynamodbServer.do_start_thread = start_thread


def main() -> None:
    sys.addaudithook(refuse_other_hosts)
    bind_gateway_to_loopback()
    fix_kinesis_ports(int(sys.argv[1]))
    keep_s3_in_own_folder()
    store_tables_in_dynalite(sys.argv[2])

    from localstack.runtime.main import main as run_localstack

    run_localstack()


if __name__ == "__main__":
    main()
