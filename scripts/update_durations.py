"""Refreshes the durations by which cases are scheduled, from the records of full runs at scale 1."""

import json
import sys
from pathlib import Path

from gpucts.registry import cases_folder
from gpucts.reports.coverage import RUN
from gpucts.session.scheduling import DURATIONS_FILE, duration_key


def main(records: list[str]) -> None:
    path = cases_folder() / DURATIONS_FILE
    tables = json.loads(path.read_text()) if path.exists() else {}
    for name in records:
        record = json.loads(Path(name).read_text())
        tables[duration_key(record["profile"], record["device"])] = {
            case["id"]: round(case["seconds"], 1)
            for case in record["cases"]
            if not case["id"].startswith(f"{RUN}.")
        }
    path.write_text(json.dumps(tables, sort_keys=True, indent=0) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
