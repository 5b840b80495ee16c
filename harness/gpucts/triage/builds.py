"""Builds of torch: interpreters that exist, and wheels and requirements that uv installs into a cache."""

import hashlib
import os
import re
import subprocess
import sys
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from gpucts.engine import interpreter
from gpucts.errors import BadInput
from gpucts.util.files import locked

_DATES = re.compile(r"(\d{4}-\d\d-\d\d) *\.\. *(\d{4}-\d\d-\d\d)")
_NIGHTLY = re.compile(r"\btorch-(\d[a-z\d.+]*?(?:\.dev|a|rc)(20\d{6})(?:\+[a-z\d.]+)?)-")
"""PyTorch's 2.12.0.dev20260411+cpu, and TheRock's 2.12.0a0+rocm7.13.0a20260411."""
_LONGEST_LISTING = 2**26
_ANSWER_SECONDS = 60


class Uninstallable(Exception):
    pass


@dataclass(frozen=True)
class Build:
    name: str
    python: str | None = None
    package: str = ""
    """What to install if `python` is None: a requirement, or the path of a wheel."""


@dataclass(frozen=True)
class Source:
    """Where packages come from."""

    indexes: Sequence[str]
    amd_architecture: str | None
    """For a failure on ROCm, the architecture where it was saved. The default index has CUDA builds only."""


def parse(texts: Sequence[str], indexes: Sequence[str]) -> list[Build]:
    builds = []
    for text in map(str.strip, texts):
        path = Path(text).expanduser()
        if dates := _DATES.fullmatch(text):
            builds += [Build(f"torch=={v}", package=f"torch=={v}") for v in _nightlies(dates, indexes)]
        elif path.suffix.lower() == ".whl":
            if not path.is_file():
                raise BadInput(f"{text}: there is no such wheel")
            builds.append(Build(path.name, package=str(path.resolve())))
        elif path.exists() or not re.match(r"[\w.-]+ *[=<>~!@\[]", text):
            builds.append(Build(text, interpreter.find(text, "the build")))
        else:
            try:
                builds.append(Build(text, package=str(Requirement(text))))
            except InvalidRequirement as error:
                raise BadInput(f"{text}: it is not a requirement such as torch==2.4.1: {error}") from error
    return builds


def _nightlies(dates: re.Match[str], indexes: Sequence[str]) -> list[Version]:
    """Returns each day's newest nightly, oldest first. A day with only an older release is left out."""
    try:
        first, last = (f"{date.fromisoformat(day):%Y%m%d}" for day in dates.groups())
    except ValueError as error:
        raise BadInput(f"{dates[0]}: {error}") from error
    if not indexes:
        raise BadInput(f"{dates[0]}: name the index that has these nightlies, with --index URL")
    found = [pair for index in indexes for pair in _NIGHTLY.findall(unquote(_listing(index)))]
    by_day = {
        day: version for version, day in sorted((Version(v), day) for v, day in found) if first <= day <= last
    }
    if not by_day:
        days = sorted(day for _, day in found)
        has = f"only those from {days[0]} to {days[-1]}" if days else "none at all"
        raise BadInput(f"{dates[0]}: no nightly of torch lies in that range; the index has {has}")
    versions = [by_day[day] for day in sorted(by_day)]
    newest = accumulate((version.release for version in versions), max)
    return [version for version, release in zip(versions, newest, strict=True) if version.release == release]


def _as_url(index: str) -> str:
    return index if "://" in index else Path(index).expanduser().resolve().as_uri()


def _listing(index: str) -> str:
    url = f"{_as_url(index).rstrip('/')}/torch/"
    try:
        with urllib.request.urlopen(
            f"{url}index.html" if url.startswith("file:") else url, timeout=_ANSWER_SECONDS
        ) as page:
            return str(page.read(_LONGEST_LISTING).decode(errors="replace"))
    except (OSError, ValueError) as error:
        raise BadInput(f"--index {index}: its list of torch's files cannot be read: {error}") from error


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpucts", "builds")


def installed(build: Build, cache: Path, source: Source, base: str) -> str:
    """Installs the build if necessary, and returns its interpreter. New environments are made from `base`."""
    if build.python:
        return build.python
    wheel = Path(build.package)
    edition = (wheel.stat().st_size, wheel.stat().st_mtime_ns) if wheel.is_file() else None
    options, variables = [f"--index={_as_url(index)}" for index in source.indexes], {}
    if source.amd_architecture is not None and not source.indexes:
        options = ["--torch-backend=auto"]
        if gfx := re.match(r"gfx\w+", source.amd_architecture):  # uv would need a ROCm tool for this
            variables = {"UV_AMD_GPU_ARCHITECTURE": gfx[0]}
    key = hashlib.sha256(repr((build.package, edition, options, variables, base)).encode()).hexdigest()
    folder = cache.absolute() / (re.sub(r"[^\w.+]+", "-", build.name)[:60] + f"-{key[:12]}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_name(f"{folder.name}.lock")):
            if not (folder / "installed").exists():
                _uv("venv", "--clear", "--no-project", f"--python={base}", str(folder))
                _uv(
                    "pip",
                    "install",
                    f"--python={folder}/bin/python",
                    *options,
                    "--",
                    build.package,
                    **variables,
                )
                (folder / "installed").touch()
    except OSError as error:
        raise BadInput(f"--cache-dir {cache}: {error}") from error
    return f"{folder}/bin/python"


def _uv(*words: str, **variables: str) -> None:
    command = [sys.executable, "-m", "uv", "--quiet", *words]
    run = subprocess.run(
        command, env=variables | os.environ, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if run.returncode:
        raise Uninstallable(" ".join(run.stderr.split())[:400])
