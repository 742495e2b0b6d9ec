import os
import signal
import sys
import threading

import pytest
import shardmux
from conftest import remaining


def test_a_rejected_key_is_parked_and_replayed_in_order(kinesis):
    handled = []

    def handle(record):
        if record.json() == 3:
            raise shardmux.Reject("out of stock")
        handled.append(record.json())

    dmux = {"sideline": {}, "batch_size": 4, "batch_per_key": 0}
    shardmux.run(handle, "orders", state="state", until_caught_up=True, dmux=dmux)
    assert sorted(handled) == [0, 1, 2, 4, 6, 8]
    replayed = []
    shardmux.replay(lambda record: replayed.append(record.json()), state="state")
    assert replayed == [3, 5, 7, 9]


def test_a_handler_that_has_not_done_its_work_acknowledges_nothing(kinesis):
    def generator(record):
        yield record

    with pytest.raises(TypeError, match="plain function"):
        shardmux.run(generator, "orders", state="state", dmux={"sideline": {"retries": 1}})
    with pytest.raises(SystemExit):
        shardmux.run(lambda _: sys.exit(3), "orders", state="state")
    assert remaining() == list(range(10))


def test_run_goes_on_after_the_main_thread_has_ended(program):
    process = program(
        "import threading\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    shardmux.run(lambda record: print(record.json()), 'orders', state='state', workers=1, until_caught_up=True)\n"
        "threading.Thread(target=work).start()"
    )
    assert sorted(map(int, process.stdout)) == list(range(10))


def test_a_process_that_a_handler_forks_ends_on_sigterm(program):
    process = program(
        "def handle(record):\n"
        "    ours, theirs = os.pipe()\n"
        "    if (child := os.fork()) == 0:\n"
        "        os.write(theirs, b'!')\n"
        "        time.sleep(30)\n"
        "        os._exit(0)\n"
        "    os.read(ours, 1)\n"
        "    os.kill(child, 15)\n"
        "    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))\n"
        "shardmux.run(handle, 'orders', state='state', workers=1, until_caught_up=True)"
    )
    assert process.stdout.readline() == "-15\n"


def test_no_handler_is_called_once_run_has_ended(kinesis):
    handled, has_ended = [], threading.Event()

    def handle(record):
        handled.append(threading.current_thread())
        os.kill(os.getpid(), signal.SIGTERM)
        has_ended.wait(60)

    dmux = {"batch_size": 10, "batch_per_key": 0}
    with pytest.raises(shardmux.Error):
        shardmux.run(handle, "orders", state="state", workers=1, dmux=dmux, drain_timeout="100ms")
    has_ended.set()
    handled[0].join()
    assert len(handled) == 1
