"""Signals, forks and kills. These read /proc."""

import os
import signal
from pathlib import Path

import pytest
import shardmux
from conftest import children_of, consumer, is_running, remaining, until


def test_ctrl_c_ends_a_quiet_wait_and_the_stop_is_clean(program):
    process = program("""
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with shardmux.Consumer("orders", state="state") as orders:
        for record in orders:
            print(record.json())
except KeyboardInterrupt:
    print("interrupted")
""")
    assert [process.stdout.readline() for _ in range(10)][-1] == "9\n"
    until(lambda: "poll" in Path(f"/proc/{process.pid}/wchan").read_text())
    process.send_signal(signal.SIGINT)
    assert process.stdout.read() == "interrupted\n"
    assert remaining() == []


def test_a_killed_program_keeps_its_progress_and_a_fork_keeps_no_shardmux_alive(program):
    process = program("""
with shardmux.Consumer("orders", state="state", snapshots={"interval": "1h"}) as orders:
    for record in orders:
        if record.json() == 4:
            while orders._session._batch.reported < 4:
                time.sleep(0.01)
            orders._session.report_progress()
            if os.fork():
                time.sleep(60)
            try:
                next(iter(orders))
            except shardmux.Error as error:
                print(error)
            sys.stdin.read()
            os._exit(0)
""")
    assert "forked" in process.stdout.readline()
    [binary] = [pid for pid in children_of(process.pid) if Path(f"/proc/{pid}/comm").read_text() == "shardmux\n"]
    process.kill()
    until(lambda: not is_running(binary))
    assert remaining() == [4, 5, 6, 7, 8, 9]


def test_the_death_of_shardmux_raises(kinesis):
    before = set(children_of(os.getpid()))
    with pytest.raises(shardmux.Error, match="killed by signal 9"), consumer(until_caught_up=False) as orders:
        [binary] = set(children_of(os.getpid())) - before
        os.kill(binary, signal.SIGKILL)
        list(orders)


def test_a_slow_loop_holds_no_backlog(kinesis, program):
    for _ in range(150):
        kinesis.put("orders", bytes(900_000))
    process = program("""
import tracemalloc
tracemalloc.start()
for record in shardmux.tail("orders", start="trim-horizon", until_caught_up=True, source={"poll_interval": "0s"}):
    time.sleep(0.005)
print(tracemalloc.get_traced_memory()[1] >> 20)
""")
    assert int(process.stdout.read()) < 20
