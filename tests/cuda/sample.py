"""Prints what a run record says of vmm, allocator and ipc, as the sample that the stand-in must equal.

python tests/cuda/sample.py reports/run-cuda-0.json > tests/cuda/card/run.json
"""

import json
import sys
from pathlib import Path


def sample_of(path):
    record = json.loads(Path(path).read_text())
    return {
        "environment": {key: record["environment"][key] for key in ("card", "torch", "runtime")},
        "cases": {
            case["id"]: {"outcome": case["outcome"], **case["behaviour"]}
            for case in record["cases"]
            if case["id"].partition(".")[0] in ("vmm", "allocator", "ipc")
        },
    }


if __name__ == "__main__":
    print(json.dumps(sample_of(sys.argv[1]), indent=0))
