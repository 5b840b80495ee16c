"""The temporary folder of a run."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The pause lets processes that are dying with the run stop writing.
_REMOVE_ON_EOF = 'read _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'

_in_use: list[Path] = []


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a folder that a helper process removes afterwards, even if this process gets SIGKILL.

    An inner block gets the outer one's folder.
    """
    if _in_use:
        yield _in_use[0]
        return
    folder = tempfile.mkdtemp(prefix="gpucts-")
    with subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_ON_EOF, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        _in_use.append(Path(folder))
        try:
            yield _in_use[0]
        finally:
            _in_use.clear()
