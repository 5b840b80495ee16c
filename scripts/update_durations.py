"""Refreshes the durations by which cases are dealt out, from the records of full runs at scale 1.

A case's time includes its waits for the card, so give several runs: the least counts.
"""

import json
import sys
from pathlib import Path

from gpucts.engine.registry import cases_folder
from gpucts.session.coverage import RUN
from gpucts.session.scheduling import DURATIONS_FILE, duration_key


def main(records: list[str]) -> None:
    path = cases_folder() / DURATIONS_FILE
    measured: dict[str, dict[str, float]] = {}
    for name in records:
        record = json.loads(Path(name).read_text())
        table = measured.setdefault(duration_key(record["profile"], record["device"]), {})
        for case in record["cases"]:
            if not case["id"].startswith(f"{RUN}."):
                table[case["id"]] = round(min(case["seconds"], table.get(case["id"], case["seconds"])), 1)
    tables = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(tables | measured, sort_keys=True, indent=0) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
