"""What a run has learnt about the hangs of one subsystem, so that they do not each cost a whole timeout."""

import pickle
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpucts.host import Call
from gpucts.util.files import write_atomically

_INNERMOST_FRAME = re.compile(r"^(?:Current thread|Stack) .*\n +(File .*)", re.MULTILINE)
_HANGS_AS_EVIDENCE = 2
_SHARE_OF_TIMEOUT = 0.1
_LEAST_SECONDS = 0.25
"""A new worker spends part of this on loading the GPU's kernel, at the very line that may hang."""
_LEAST_SECONDS_ON_THE_CPU = 0.05


@dataclass(frozen=True)
class KnownHang:
    """The lines of Python at which earlier inputs of the same operation were stuck until their timeout."""

    lines: frozenset[str]
    seconds: float
    """How long an input may run before its worker is asked where it is."""

    def shows_in(self, output: str) -> bool:
        return stuck_line(output) in self.lines


def stuck_line(output: str) -> str:
    """Returns the innermost frame of the last stack that faulthandler printed, or an empty string."""
    frames = _INNERMOST_FRAME.findall(output)
    return frames[-1] if frames else ""


class Hangs:
    """The run's processes share this through `folder`. Without one, or on a full disk, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.has_passing_input = False

    def note_hang(self, operation: str, output: str) -> None:
        if self._folder and operation and (line := stuck_line(output)):
            with suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                with (self._folder / "lines").open("a", encoding="utf-8") as file:
                    file.write(f"{operation!r} {line}\n")

    def lines(self, operation: str) -> list[str]:
        """Returns the line at which each earlier hang of this operation was stuck."""
        if not self._folder or not operation or not (path := self._folder / "lines").exists():
            return []
        prefix, noted = f"{operation!r} ", path.read_text(encoding="utf-8").splitlines()
        return [line.removeprefix(prefix) for line in noted if line.startswith(prefix)]

    def known(self, operation: str, timeout: float) -> KnownHang | None:
        """Returns the known hang of this operation, if it has hung often enough to rule out a stall."""
        if len(lines := self.lines(operation)) < _HANGS_AS_EVIDENCE:
            return None
        return KnownHang(frozenset(lines), max(_SHARE_OF_TIMEOUT * timeout, _LEAST_SECONDS))

    def known_while_shrinking(self, operation: str, on_gpu: bool) -> KnownHang | None:
        """Like `known`, but less careful, since the shrunk input is confirmed with the whole timeout."""
        lines = self.lines(operation)
        seconds = _LEAST_SECONDS if on_gpu else _LEAST_SECONDS_ON_THE_CPU
        return KnownHang(frozenset(lines), seconds) if lines else None

    def note_pass(self, property_name: str, call: Call) -> None:
        """Keeps the first input that passed. It shows later whether the subsystem still answers at all."""
        self.has_passing_input = True
        if self._folder and not (path := self._folder / "passed").exists():
            with suppress(OSError):
                write_atomically(path, pickle.dumps((property_name, call)))

    def passing_input(self) -> tuple[str, Call] | None:
        if not self._folder or not (path := self._folder / "passed").exists():
            return None
        kept: tuple[str, Call] = pickle.loads(path.read_bytes())
        return kept
