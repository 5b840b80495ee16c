"""Runs the commands of the table in a temporary folder."""

import os
import re
import shutil
import sys
from multiprocessing import Process
from pathlib import Path

from measuring import measure

ROOT = Path(__file__).resolve().parents[2]
RELEASED = "b92b7c4"
_ESCAPE = re.compile(r"\x1b\[[\d;?]*\w|\r")


class NotMeasured(Exception):
    def __init__(self, reason, is_failure=True):
        super().__init__(reason)
        self.is_failure = is_failure


def on_path(*folders):
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), *inherited])}


def planted(fault):
    return on_path(ROOT / "mutants/site") | {
        "GPUCTS_FAULT": f"{Path(__file__).with_name('faults.py')}:{fault}"
    }


class Bench:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        python = Path(shutil.which(options.python) or options.python).absolute()
        self.python = python / "bin/python" if python.is_dir() else python
        self.target = [f"--python={self.python}", f"--device={options.device}"]
        self._commands = 0

    def command(self, *words, statuses=(0,), environment=None, tries=1):
        """Returns the fastest of `tries`. A command that ends with another status has not done its work."""
        found = []
        for _ in range(tries):
            found.append(measured := measure(words, self.folder, environment or {}))
            text = f"{' '.join(map(str, words))[:1000]}\n{_ESCAPE.sub('', measured.text)}"
            self._commands += 1
            if keep := self.options.keep:
                keep.mkdir(parents=True, exist_ok=True)
                (keep / f"{self._commands:03}.log").write_text(text)
            if measured.status not in statuses:
                raise NotMeasured(
                    f"exit status {measured.status} after {measured.seconds:.1f} s\n{text[-2000:]}"
                )
        return min(found, key=lambda measured: measured.seconds)

    def gpucts(self, *words, **options):
        return self.command(sys.executable, "-m", "gpucts", *words, **options)

    def run(self, *words, **options):
        return self.gpucts("run", *self.target, *words, **options)

    def whole_run(self, *words, **options):
        return self.run(*words, *self.options.run_options, **options)

    def made(self, name, write, *sizes):
        """Writes an input once. Another process does it, since a command's peak starts at this one's size."""
        if not (path := self.folder / name).exists():
            (writer := Process(target=write, args=(path, *sizes))).start()
            writer.join()
            if writer.exitcode:
                raise NotMeasured(f"{name} could not be written")
        return path
