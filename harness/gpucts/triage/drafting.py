"""Proposes a known-defect entry for a failure, and widens it until the failure's case passes."""

import argparse
import io
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from packaging.version import Version

from gpucts import launch
from gpucts.diagnosis.message import title
from gpucts.engine.health import Unusable
from gpucts.engine.results import Failure
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.host import Unsupported
from gpucts.known import entries
from gpucts.record import CaseResult, Outcome
from gpucts.reports import loading
from gpucts.repro import reproducer
from gpucts.repro.reproducer import Reproducer
from gpucts.session import caseid
from gpucts.session.execution import Execution
from gpucts.triage import first_advice, probing, proposal
from gpucts.util.files import MIB, read_bytes, write_atomically
from gpucts.util.text import counted

_ROUNDS = 6
_PROBE_SCALE = 5


@dataclass
class _Probe:
    """A pytest plugin that runs one case, and collects samples where the case would fail."""

    case: str
    samples: probing.Samples

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, Execution):
            plugin.verdict_type = self.samples.verdict_type()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item for item in items if (case := caseid.from_node_id(item.nodeid)) and case.case == self.case
        ]


class Draft:
    def __init__(
        self, saved: Reproducer, failure: Failure, tester: Tester, arguments: argparse.Namespace
    ) -> None:
        self._saved, self._failure, self._tester, self._arguments = saved, failure, tester, arguments
        self._output: Path = arguments.output
        self._samples = probing.Samples(tester.subsystem.facts, failure.mismatches[0].quantity)
        others = [path for path in arguments.known if path.resolve() != self._output.resolve()]
        self.id = self._unused_id([*others, self._output] if self._content() else others)
        self._run_options = [
            f"--device={tester.device.name}",
            f"--call-timeout={arguments.call_timeout}",
            "-k",
            saved.case,
        ]
        same = {
            "python": [arguments.python],
            "driver-library": [arguments.driver_library],
            "cases": arguments.cases,
            "impl": arguments.impl,
            "known": others,
        }
        self._run_options += [
            f"--{flag}={value}" for flag, values in same.items() for value in values if value
        ]
        self._run_options.append(f"--profile={arguments.profile}")
        if arguments.allow_gpu_faults:
            self._run_options.append("--allow-gpu-faults")

    def _unused_id(self, site_files: list[Path]) -> str:
        taken = {re.sub("[-_]", "", defect.id) for defect in entries.load_all(site_files)}
        stem = (
            re.sub(r"[^a-z0-9]+", "-", self._saved.case.lower().partition(".")[2]).strip("-")[:90] or "defect"
        )
        names = (f"{stem}-{number}" if number > 1 else stem for number in range(1, 10**4))
        return next(
            n for n in names if n.replace("-", "") not in taken and not self._reproducer_path(n).exists()
        )

    def _content(self) -> bytes:
        """Reads the output file each time, since someone may edit it while we are probing."""
        content = read_bytes(self._output, 4 * MIB) if self._output.exists() else b""
        return content if content.strip() else b""

    def _reproducer_path(self, name: str) -> Path:
        return self._output.with_name(f"{self._saved.subsystem}.{name}.json")

    def write(self, say: Callable[[str], None]) -> bool:
        """Adds the entry if the case passes with it. Otherwise changes nothing and returns False."""
        with tempfile.TemporaryDirectory(prefix="gpucts-draft-") as folder:
            self._probe_case(Path(folder))
            failure, earlier = self._failure, ""
            for _ in range(_ROUNDS):
                self._probe_around(failure)
                text, account = self._propose()
                red, effect = self._check(text, Path(folder))
                if red is None:
                    write_atomically(self._reproducer_path(self.id), self._saved.to_json())
                    write_atomically(self._output.resolve(), self._with_entry(text))
                    say(f"{text}\n{account}")
                    say(f"With this entry, {self._saved.case} passes on two seeds, where it {effect}.")
                    say(f"It is in {self._output}, and its reproducer in {self._reproducer_path(self.id)}.")
                    return True
                if text == earlier or not red.reproducer:
                    break
                call, earlier = reproducer.load(Path(folder, red.reproducer)), text
                if call.property != self._saved.property:
                    break
                failure = replace(failure, call=call.call)
        say(f"{text}\nNothing was written, since {self._saved.case} still fails with this entry:")
        say(red.message if red else "")
        return False

    def _probe_around(self, failure: Failure) -> None:
        checked = self._tester.subsystem.property_named(self._saved.property)
        tester = replace(self._tester, verdict_type=self._samples.verdict_type())
        for call in probing.neighbours(checked, failure):
            with suppress(Unsupported, Unusable):
                tester.attempt(checked, call)

    def _probe_case(self, folder: Path) -> None:
        words = [
            *self._run_options,
            f"--report-dir={folder}",
            "--shrink-timeout=0",
            f"--seed={self._arguments.seed}",
        ]
        words += [f"--scale={_PROBE_SCALE if self._arguments.profile == 'smoke' else 1}"]
        if self._content():
            words.append(f"--known={self._output}")
        with redirect_stdout(io.StringIO()):
            launch.run_suite(words, [_Probe(self._saved.case, self._samples)])

    def _propose(self) -> tuple[str, str]:
        (wrong, right), device, kind = self._samples.tables(), self._tester.device, self._failure.kind
        if not wrong:
            raise BadInput("the failure did not repeat, so the inputs that it affects cannot be found")
        if kind in ("crash", "hang"):  # such inputs are avoided, so only facts of the whole call apply
            of_call = self._samples.verdicts[-1].of_call
            wrong = {name: values for name, values in wrong.items() if name in of_call}
        region, inside = proposal.region(wrong, right, self._tester.subsystem.facts)
        if kind in ("crash", "hang"):
            del region["quantity"]
        if not region:
            raise BadInput(
                "no fact of this subsystem sets the failing inputs apart; `doctor --facts` lists them"
            )
        key = "torch" if self._tester.subsystem.needs_torch or device.backend == "cpu" else "runtime"
        checked = self._tester.subsystem.property_named(self._saved.property)
        fields = {
            "id": self.id,
            "subsystem": self._saved.subsystem,
            "summary": title(checked, self._failure)[:240],
            **first_advice.keys(self._tester.subsystem, self._failure, region, self._tester.known),
            **first_advice.workaround(self._tester, checked, self._failure, region),
            "scope": {
                "backends": [device.backend],
                key: f"=={Version(device.environment[key]).base_version}",
            },
            "region": region,
            "ceiling": proposal.ceiling(wrong, kind),
            "witness": self._reproducer_path(self.id).name,
        }
        text = "[[defect]]\n" + "".join(
            f"{name} = {proposal.as_toml(value)}\n" for name, value in fields.items()
        )
        total = right["quantity"].size if right else 0
        account = (
            f"It covers the {counted(wrong['quantity'].size, 'wrong result')} that were found, "
            "and any other that is in its region and no worse than its ceiling. "
            f"Of the {total:,} right ones, {inside:,} lie in that region."
        )
        if missing := [key for key in ("impact", "uses", "workaround") if key not in fields]:
            account += f" For `gpucts known` to advise on it, add: {', '.join(missing)}."
        return text, account

    def _with_entry(self, text: str) -> bytes:
        before = self._content() or f"version = {entries.VERSION}\n".encode()
        end = b"\r\n" if b"\r\n" in before else b"\n"
        gap = end if before.endswith(b"\n") else end + end
        return before + gap + text.encode().replace(b"\n", end)

    def _check(self, text: str, folder: Path) -> tuple[CaseResult | None, str]:
        """Runs the case with the entry. Returns its first red result, or else what the entry did."""
        draft = self._output.with_name(f".{self._output.name}.{folder.name}")
        witness = folder / "witness.json"
        write_atomically(witness, self._saved.to_json())
        text = text.replace(json.dumps(self._reproducer_path(self.id).name), proposal.as_toml(str(witness)))
        excused = steered = 0
        try:
            # Beside the real file, because its reproducers have relative paths.
            write_atomically(draft, self._with_entry(text))
            entries.load(draft)
            for seed in (self._arguments.seed, self._arguments.seed + 1):
                command = [sys.executable, "-m", "gpucts", "run", "--no-config", *self._run_options]
                command.append(f"--known={draft}")
                command += [f"--seed={seed}", f"--report-dir={folder}", "--shrink-timeout=1"]
                command += ["-k", f"{self._saved.case} or {self._saved.subsystem}.known.{self.id}"]
                subprocess.run(command, capture_output=True)
                cases = loading.load(folder / f"run-{self._tester.device.slug}.json").cases
                ours = [case for case in cases if case.id == self._saved.case]
                if not ours and not any(case.outcome.red for case in cases):
                    raise BadInput(f"there is no case {self._saved.case} to check the entry with")
                for case in [*ours, *(case for case in cases if case.defect == self.id or not ours)]:
                    if case.outcome.red:
                        return case, ""
                if ours[0].outcome is Outcome.SKIPPED and self.id not in ours[0].steered:
                    raise Unsupported(f"{self._saved.case} cannot check the entry: {ours[0].message}")
                excused += ours[0].excused.get(self.id, 0)
                steered += ours[0].steered.get(self.id, 0)
        finally:
            draft.unlink(missing_ok=True)
        if steered:
            return None, f"kept {counted(steered, 'input')} from running"
        return None, f"covered {counted(excused, 'wrong result')}"
