"""Runs a reproducer script in the interpreter under test."""

import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from gpucts.host import Call, Host, Observation


def run_script(call: Call, host: Host) -> Observation:
    """Runs it in this worker, which has already imported torch, or in a new interpreter if "alone" is set."""
    host.retire()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(call["source"], encoding="utf-8")
        Path(folder, "script.bin").write_bytes(call["inputs"])
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
        if call["alone"]:
            os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix or ""  # see bytecode.py
            command = [sys.executable, "-B", f"{folder}/script.py", *filter(None, [host.library])]
            run = subprocess.run(command, capture_output=True, errors="replace")
            return {"status": run.returncode, "errors": run.stderr}
        try:
            runpy.run_path(f"{folder}/script.py", run_name="__main__")
        except SystemExit as ending:
            return {"status": int(bool(ending.code)), "errors": ""}
        except Exception:
            return {"status": 1, "errors": traceback.format_exc()}
    return {"status": 0, "errors": ""}
