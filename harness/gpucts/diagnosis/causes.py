"""Chooses one case to shrink and script for each cause of failure, among all processes of a run."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpucts.util.files import locked, write_atomically

_STEADY_CASES = 3


@dataclass
class _Findings:
    shrunk_in: str = ""
    """The case and device that shrink this cause."""
    shrunk_one_is_flaky: bool = False
    steady: int = 0
    flaky: int = 0


class Cause:
    """One case's view of a cause. Without a `folder`, or on a full disk, every case is the first with it."""

    def __init__(self, folder: Path | None, key: str, case: str) -> None:
        self._path = folder and folder / f"cause-{hashlib.sha256(key.encode()).hexdigest()}"
        self._case = case
        self.shrunk_in = ""
        """The other case that shrinks this cause. It is empty if this case must."""
        self.always_repeats = False
        """Whether several cases have repeated their failure every time, and none was flaky."""
        with suppress(OSError), self._findings() as findings:
            findings.shrunk_in = findings.shrunk_in or case
            if findings.shrunk_in != case:
                self.shrunk_in = findings.shrunk_in
            self.always_repeats = findings.steady >= _STEADY_CASES and not findings.flaky

    def note(self, flaky: bool) -> None:
        """Records whether this case's failure repeated.

        If it did, and the case that was shrunk was flaky, this one takes over: it is the better reproducer.
        """
        with suppress(OSError), self._findings() as findings:
            if flaky:
                findings.flaky += 1
            else:
                findings.steady += 1
            if not flaky and findings.shrunk_one_is_flaky:
                findings.shrunk_in, self.shrunk_in = self._case, ""
            if findings.shrunk_in == self._case:
                findings.shrunk_one_is_flaky = flaky

    @contextmanager
    def _findings(self) -> Iterator[_Findings]:
        if not self._path:
            yield _Findings()
            return
        with locked(self._path.with_suffix(".lock")):
            findings = pickle.loads(self._path.read_bytes()) if self._path.exists() else _Findings()
            yield findings
            write_atomically(self._path, pickle.dumps(findings))
