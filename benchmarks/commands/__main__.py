"""Times each command of gpucts on a small and a large input. Exits 1 if a target is missed."""

import argparse
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from bench import RELEASED, Bench, NotMeasured
from rows import ROWS

MOST_MIB = 2048
LINE = "{:18} {:46} {:>8} {:>9}  {}"


def selects(word, name):
    return f"{name}.".startswith(f"{word}.") or (name.endswith(f".{word}") and word in ("small", "large"))


def parse():
    parser = argparse.ArgumentParser(
        "benchmarks/commands", description=__doc__, epilog=f"Rows: {' '.join(ROWS)}"
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="a row, a group such as red, or small or large")
    add("--python", default=sys.executable, help="the interpreter whose torch is tested")
    add("--device", default="auto")
    add("--released", type=Path, metavar="DIR", help=f"the source of {RELEASED} (default: taken from git)")
    add(
        "--run-options", type=shlex.split, default=[], metavar="WORDS", help="more options for each whole run"
    )
    add("--keep", type=Path, metavar="DIR", help="save each command's output and run record there")
    options = parser.parse_args()
    chosen = {word: [name for name in ROWS if selects(word, name)] for word in options.rows or ROWS}
    if unknown := [word for word, names in chosen.items() if not names]:
        parser.error(f"no such row: {', '.join(unknown)}")
    options.rows = [*dict.fromkeys(name for names in chosen.values() for name in names)]
    return options


def print_row(name, bench):
    """Returns whether the row meets its targets."""
    try:
        row = ROWS[name](bench)
    except NotMeasured as reason:
        print(f"{name:18} {'FAILED' if reason.is_failure else 'skipped'}: {reason}", flush=True)
        return not reason.is_failure
    seconds, mib = row.measured.seconds, row.measured.peak_mib
    notes = [f"{row.comparison}{'' if row.is_met else ': MISSED'}"] if row.comparison else []
    if mib > MOST_MIB:
        notes.append(f"above {MOST_MIB} MiB: MISSED")
    print(LINE.format(name, row.input, f"{seconds:.2f}", f"{mib:.0f}", "; ".join(notes)).rstrip(), flush=True)
    return row.is_met and mib <= MOST_MIB


def main():
    options = parse()
    print(LINE.format("row", "input", "seconds", "peak MiB", "against its target"), flush=True)
    with tempfile.TemporaryDirectory(prefix="gpucts-bench-") as folder:
        bench = Bench(Path(folder), options)
        met = [print_row(name, bench) for name in options.rows]
        for record in Path(folder).glob("*/run-*.json") if options.keep else ():
            shutil.copy(record, options.keep / f"{record.parent.name}-{record.name}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
