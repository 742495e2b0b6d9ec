"""From keyword arguments to the command that starts the binary. The binary checks all settings."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from ._errors import Error, SettingsError

PathLike = str | os.PathLike[str]
Time = str | datetime


@dataclass
class Command:
    arguments: list[str]
    #: They may hold secrets, so they go through the environment, which other users cannot see.
    settings: dict[str, Any]


def _installed_binaries() -> Iterator[Path]:
    site = Path(__file__).resolve().parent.parent
    for record in site.glob("shardmux-*.dist-info/RECORD"):
        # With `pip install --target`, the record is wrong about the folder.
        yield site / "bin" / "shardmux"
        for line in record.read_text(encoding="utf-8").splitlines():
            path = line.partition(",")[0]
            if path.endswith("/shardmux"):
                yield site / path


def find_binary() -> str:
    """The one that was installed with this package, or else the one on PATH."""
    found = next((str(path) for path in _installed_binaries() if path.is_file()), None) or shutil.which("shardmux")
    if found is None:
        raise Error("the shardmux binary is neither installed with this package nor on PATH; install the wheel")
    return found


def _plain(value: Any) -> Any:
    """What JSON has for the values that Python has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)}us"
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise SettingsError(f"the time {value} has no zone; give it a tzinfo")
        return value.isoformat()
    raise SettingsError(f"a setting cannot be of the type {type(value).__name__}")


def encode_settings(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, default=_plain)


def _without_none(table: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """None means "not given". Deeper down it may be data, such as a filter's null."""
    kept = {key: value for key, value in table.items() if value is not None}
    return {
        key: _without_none(value, depth - 1) if depth and isinstance(value, Mapping) else value
        for key, value in kept.items()
    }


def set_key(tables: dict[str, Any], table: str, key: str, value: object) -> None:
    """For an argument that stands for one key."""
    if value is None:
        return
    given = tables.get(table) or {}
    if not isinstance(given, Mapping):
        raise SettingsError(f"{table}: must be a dict of settings")
    if given.get(key) is not None:
        raise SettingsError(f"{table}.{key}: is given twice, as an argument and in {table}=; keep one")
    tables[table] = {**given, key: value}


def command_for(words: Sequence[str], mode: str, config: PathLike | None, tables: dict[str, Any]) -> Command:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    arguments = [*words, "--log-format=json", f"--sink=client:{mode}:{program}"]
    if config is not None:
        arguments.append(f"--config={os.fspath(config)}")
    for name in ("region", "profile", "endpoint_url"):
        if (value := tables.pop(name, None)) is not None:
            arguments.append(f"--{name.replace('_', '-')}={value}")
    if tables.get("sink") is not None:
        raise SettingsError("sink: your program is the sink; leave this out")
    return Command(arguments, _without_none(tables, depth=1))


def run_command(
    mode: str,
    streams: Sequence[str],
    state: PathLike | None,
    config: PathLike | None,
    start: Time | None,
    until: Time | None,
    until_caught_up: bool,
    tables: dict[str, Any],
    keeps_state: bool = True,
) -> Command:
    if keeps_state and state is None and config is None and not os.environ.get("SHARDMUX_STATE"):
        raise SettingsError('state: is needed to keep the positions; give a folder or "s3://bucket/prefix"')
    if not all(isinstance(stream, str) for stream in streams):
        raise SettingsError(
            'source.streams: give each name or ARN as an argument of its own, as in ("orders", "refunds")'
        )
    tables = {**tables, "state": state}
    set_key(tables, "source", "streams", list(streams) or None)
    set_key(tables, "source", "from", start)
    set_key(tables, "source", "until", until)
    words = ["run"]
    if until_caught_up:
        words.append("--until-caught-up")
    if not keeps_state:
        words.append("--no-state")
    return command_for(words, mode, config, tables)
