"""How often noise alone would make `compare` report a doubled time. Exits 1 above one night in 1,000.

python benchmarks/cost_noise.py                     # from the recorded runs
python benchmarks/cost_noise.py DIR...              # from your own report folders of one build
python benchmarks/cost_noise.py DIR... --save NAME  # and add those to the recorded runs
"""

import argparse
import itertools
import lzma
import math
import statistics
import sys
from pathlib import Path

import msgspec

from gpucts.figures import Figure
from gpucts.fleet import costs, sources

RECORDED = Path(__file__).resolve().parents[1] / "tests/harness/fleet/time_noise.json.xz"
Run = dict[str, Figure]
TAIL_SHARE = 0.01


def recorded() -> dict[str, list[Run]]:
    return msgspec.json.decode(lzma.decompress(RECORDED.read_bytes()), type=dict[str, list[Run]])


def times_in(folder: Path) -> Run:
    cases = (case for source in sources.find(folder) for case in source.load().record.cases)
    return {f"{c.id}: {name}": f for c in cases for name, f in c.costs.items() if f.kind == "time"}


def false_alarms_per_night(ways: list[float], nights: int) -> float:
    """Extends the largest changes with an exponential tail, which is heavier than a normal one."""
    start, *tail = sorted(ways)[-round(TAIL_SHARE * len(ways)) - 1 :]
    return len(tail) / nights * math.exp(-(1 - start) / (statistics.fmean(tail) - start))


def report(title: str, runs: list[Run]) -> float:
    nights = list(itertools.permutations(runs, 2))
    pairs = [(old[name], new[name]) for old, new in nights for name in old.keys() & new.keys()]
    steady = [(old, new) for old, new in pairs if not (old.too_noisy or new.too_noisy)]
    shifts = list(itertools.starmap(costs.shift_of, steady))
    rate = false_alarms_per_night(list(itertools.starmap(costs.way_to_red, steady)), len(nights))
    print(
        f"{title}: {len(runs)} runs, {len(pairs):,} comparisons, {len(pairs) - len(steady):,} too noisy, "
        f"{shifts.count(costs.Shift.CHANGED):,} listed, {shifts.count(costs.Shift.REGRESSED):,} red; "
        f"largest growth {max(itertools.starmap(costs.growth, steady)) - 1:.0%}; "
        f"estimated false alarms a night: {rate:.1g}"
    )
    return rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR")
    parser.add_argument("--save", metavar="NAME")
    options = parser.parse_args()
    if len(options.folders) < 2 and (options.folders or options.save):
        parser.error("give at least two folders")
    sets = (
        {options.save or "these runs": [*map(times_in, options.folders)]} if options.folders else recorded()
    )
    if options.save:
        RECORDED.write_bytes(lzma.compress(msgspec.json.encode(recorded() | sets)))
    return int(max(itertools.starmap(report, sets.items())) > 0.001)


if __name__ == "__main__":
    sys.exit(main())
