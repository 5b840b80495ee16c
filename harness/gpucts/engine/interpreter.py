"""The interpreter under test, and the command that starts a fork server in it."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from gpucts.errors import BadInput
from gpucts.worker import start

_OLDEST_PYTHON = (3, 10)
OWN_PACKAGES = ("gpucts", "gpucts_reference", "gpucts_cases")
_ANSWER_SECONDS = 30
_REMEDY = "Name the python that imports your torch, such as ENVIRONMENT/bin/python"


def locate(text: str, role: str = "--python") -> str:
    """Resolves a path, an environment's folder or a name on PATH. A venv's symlink is not followed."""
    path = Path(text.strip()).expanduser()
    found = shutil.which(path / "bin/python" if path.is_dir() else os.path.expanduser(text.strip()))
    if found is None:
        cause = "it is not an executable file" if path.exists() else "there is no such program"
        raise BadInput(f"{role} {text}: {cause}. {_REMEDY}")
    return os.path.abspath(found)


def find(text: str, role: str = "--python") -> str:
    """Like `locate`, and checks that it is a Python which is new enough."""
    found = locate(text, role)
    question = [found, "-B", "-c", "import sys; print('python %d.%d' % sys.version_info[:2])"]
    try:
        answer = subprocess.run(
            question, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = f"{error.strerror}" if isinstance(error, OSError) else f"no answer within {_ANSWER_SECONDS} s"
        raise BadInput(
            f"{role} {text}: it is not a working Python interpreter ({cause}). {_REMEDY}"
        ) from error
    version = re.search(r"^python (\d+)\.(\d+)$", answer.stdout, re.MULTILINE)
    if version is None:
        said = f"\n{answer.stderr[-1000:]}".rstrip()
        raise BadInput(f"{role} {text}: it is not a working Python interpreter. {_REMEDY}{said}")
    if tuple(map(int, version.groups())) < _OLDEST_PYTHON:
        raise BadInput(f"{role} {text}: it is {version[0]}. Name an environment with Python 3.10 or later")
    return found


def server_command(
    python: str | None,
    listener: int | None,
    modules: Sequence[str],
    scratch: Path | None,
    added_packages: Mapping[str, str],
) -> list[str]:
    """Returns the command line. Without `python`, it uses this interpreter and this process's sys.path.

    Without `listener`, it starts the worker of `replay --foreground` and no fork server.
    """
    own = {name: str(Path(import_module(name).__path__[0]).parent) for name in OWN_PACKAGES}
    arguments = {
        "packages": {**own, **added_packages},
        "path": None if python else sys.path,
        "scratch": scratch and str(scratch),
        "listener": listener,
        "modules": modules,
    }
    return [python or sys.executable, "-B", "-u", os.path.realpath(start.__file__), json.dumps(arguments)]
