"""With this folder on PYTHONPATH, plants the fault GPUCTS_FAULT=FILE:NAME in every Python process."""

import os

if os.environ.get("GPUCTS_FAULT"):
    import planting

    planting.plant(os.environ["GPUCTS_FAULT"])
