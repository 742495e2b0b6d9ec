"""The shardmux process, its pipes and its log."""

from __future__ import annotations

import json
import logging
import os
import select
import subprocess
import threading
import weakref
from collections import deque
from contextlib import suppress

from . import _protocol
from ._command import Command, encode_settings, find_binary
from ._errors import DataLossError, Error, SettingsError

logger = logging.getLogger("shardmux")

_LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO}
_ERRORS = {2: SettingsError, 4: DataLossError}
#: The exit code of a bounded run that was stopped before its goal.
_UNFINISHED = 5


class Pipe:
    """Our end of a pipe. A forked process closes its copy, or the child would outlive the program that started it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor: int | None = descriptor
        _open_pipes.add(self)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self) -> None:
        self.close()


_open_pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()


def _close_inherited_pipes() -> None:
    for pipe in list(_open_pipes):
        pipe.close()


os.register_at_fork(after_in_child=_close_inherited_pipes)


def start(arguments: list[str], variables: dict[str, str], stdout: int) -> tuple[subprocess.Popen[bytes], Pipe]:
    """Gives the process and its stdin. It has a session of its own, so that Ctrl-C in a terminal reaches only us."""
    command = [find_binary(), *arguments]
    theirs, ours = os.pipe()
    stdin = Pipe(ours)
    try:
        process = subprocess.Popen(
            command,
            stdin=theirs,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables},
            start_new_session=True,
        )
    except OSError as cause:
        raise Error(f"cannot start {command[0]}: {cause}") from cause
    finally:
        os.close(theirs)
    return process, stdin


def _relay_log(process: subprocess.Popen[bytes], last_words: deque[str]) -> None:
    assert process.stderr is not None
    with process.stderr:
        for line in process.stderr:
            try:
                entry = json.loads(line)
                level, message = _LEVELS.get(entry["level"], logging.DEBUG), entry["message"]
            except (ValueError, KeyError, TypeError):
                # Such as a panic, which is no JSON.
                level, message = logging.ERROR, line.decode(errors="replace").rstrip()
                last_words.append(message)
            else:
                if level == logging.ERROR:
                    last_words.clear()
                    last_words.append(message)
            logger.log(level, "%s", message)
    process.wait()


class Child:
    """One run of shardmux."""

    def __init__(self, command: Command) -> None:
        variables = {"SHARDMUX_OVERRIDES": encode_settings(command.settings)}
        ours, theirs = os.pipe()
        self._stdout = Pipe(ours)
        try:
            self._process, self._stdin = start(command.arguments, variables, theirs)
        finally:
            os.close(theirs)
        os.set_blocking(ours, False)
        self.output = ours
        self._frames = _protocol.FrameReader(ours)
        self._readable = select.poll()
        self._readable.register(ours, select.POLLIN)
        self._owner = os.getpid()
        # A signal handler may send while its own thread does.
        self._sending = threading.RLock()
        self._last_words: deque[str] = deque(maxlen=20)
        self._log = threading.Thread(
            target=_relay_log, args=(self._process, self._last_words), name="shardmux log", daemon=True
        )
        self._log.start()
        self.send(_protocol.hello())

    def is_ours(self) -> bool:
        """False in a forked process."""
        return self._owner == os.getpid()

    def send(self, frame: bytes) -> None:
        """If shardmux has ended, the next read says why."""
        with self._sending, suppress(BrokenPipeError):
            while frame and self._stdin.descriptor is not None:
                frame = frame[os.write(self._stdin.descriptor, frame) :]

    def read_frame(self) -> bytes | None:
        """As `FrameReader.read`."""
        return self._frames.read()

    def wait_for_output(self) -> None:
        self._readable.poll()

    def disconnect(self) -> None:
        """shardmux then stores what was acknowledged, and exits."""
        with self._sending:
            self._stdin.close()

    def wait_for_exit(self, was_stopped: bool) -> None:
        """Raises what shardmux has failed with."""
        self.disconnect()
        self._log.join()
        self._stdout.close()
        code = self._process.wait()
        if code == 0 or (code == _UNFINISHED and was_stopped):
            return
        silent = f"shardmux was killed by signal {-code}" if code < 0 else f"shardmux has exited with {code}"
        raise _ERRORS.get(code, Error)("\n".join(self._last_words) if self._last_words and code > 0 else silent)
