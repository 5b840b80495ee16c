"""Reads a run record, and rejects one that is malformed or inconsistent."""

import re
from collections import Counter
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath

import msgspec

from gpucts.errors import BadInput
from gpucts.record import FORMAT, REPRODUCER_FOLDERS, REVISION, VERSION, ErrorMap, RunRecord
from gpucts.reports import migration
from gpucts.util.files import MIB, read_text

_MAX_BYTES = 64 * MIB
_MAX_MAP_SIDE = 256
_MAX_SHARDS = 9999


class _Header(msgspec.Struct):
    format: object = None
    version: object = None
    revision: int = 1


def load(path: Path) -> RunRecord:
    text = read_text(path, _MAX_BYTES)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise ValueError(f'"format" is not "{FORMAT}"')
        if header.version != VERSION:
            raise ValueError(f"its version is {header.version!r}; this gpucts reads version {VERSION}")
        record = msgspec.json.decode(text, type=RunRecord)
        _check(record)
        if header.revision < REVISION:
            migration.complete_record(record)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path}: not a usable run record: {error}") from error
    return record


def start_time(text: str) -> datetime | None:
    """Parses a time into UTC, which is also the default zone. Returns None if it is missing or invalid."""
    try:
        time = msgspec.convert(text, datetime)
        return time.replace(tzinfo=timezone.utc) - (time.utcoffset() or timedelta())
    except (msgspec.ValidationError, OverflowError):
        return None


def _check(record: RunRecord) -> None:
    if not re.fullmatch(r"\w[\w.-]*", record.name):
        raise ValueError(f"label and device give {record.name!r}, which cannot name a file")
    if record.started and not start_time(record.started):
        raise ValueError(f"it started at {record.started!r}, which is not an RFC 3339 time")
    if record.shard and not 1 <= record.shard[0] <= record.shard[1] <= _MAX_SHARDS:
        raise ValueError("there is no shard {}/{}".format(*record.shard))
    for case_id, count in Counter(case.id for case in record.cases).most_common(1):
        if count > 1:
            raise ValueError(f"it holds {case_id} {count} times")
    for saved in filter(None, (case.reproducer for case in record.cases)):
        parts = PurePosixPath(saved).parts
        if len(parts) < 3 or parts[0] not in REPRODUCER_FOLDERS or parts[1] != record.name or ".." in parts:
            raise ValueError(f"the reproducer {saved!r} is not in one of this device's folders")
    for name, error_map in record.maps.items():
        _check_map(name, error_map)


def _check_map(name: str, error_map: ErrorMap) -> None:
    for axis in (error_map.x, error_map.y):
        if not 1 < len(axis.edges) <= _MAX_MAP_SIDE + 1 or any(a >= b for a, b in pairwise(axis.edges)):
            raise ValueError(f"an axis of the map {name!r} needs 2 to {_MAX_MAP_SIDE + 1} rising edges")
    cells = _cells(len(error_map.x.edges) - 1, len(error_map.y.edges) - 1)
    if not cells.issuperset(chain(error_map.errors, error_map.known, error_map.failed)):
        raise ValueError(f"the map {name!r} has a cell outside its axes")


@lru_cache(maxsize=8)
def _cells(columns: int, rows: int) -> frozenset[str]:
    return frozenset(f"{column},{row}" for column in range(columns) for row in range(rows))
