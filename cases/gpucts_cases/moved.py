"""Earlier names, which stay importable. gpucts_reference.redirect explains the table."""

MOVED = {
    "gpucts_cases.driver": "gpucts_cases.kits.worker.driver",
    "gpucts_cases.layouts": "gpucts_cases.kits.layouts",
    "gpucts_cases.tensors": "gpucts_cases.kits.worker.tensors",
    "gpucts_cases.tensors:soil": "gpucts_cases.kits.worker.tensors:poison_free_blocks",
}
