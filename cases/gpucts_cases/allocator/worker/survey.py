"""Worker side: what the driver beneath torch's allocator can do."""

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps.process import DRIVER_FUNCTIONS
from gpucts_cases.allocator.worker.captures import is_capture_error
from gpucts_cases.allocator.worker.fault_injector import find_slots
from gpucts_cases.driver import MEMORY_POOLS_ATTRIBUTE, Driver

_graphs: list[torch.cuda.CUDAGraph] = []
"""Never freed: on ROCm a graph's destructor waits for the GPU, and may abort if it cannot."""


def invalidate_a_capture(call: Call, host: Host) -> Observation:
    """Gives the driver's error from the capture's stream afterwards, if there is one."""
    torch.cuda.set_device(host.index)
    host.retire()
    _graphs.append(graph := torch.cuda.CUDAGraph())
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        graph.capture_begin()
        for action in stream.synchronize, graph.capture_end, stream.synchronize:
            try:
                action()
                complaint = ""
            except RuntimeError as error:
                complaint = str(error).partition("\n")[0] if is_capture_error(error) else ""
    return {"stream error": complaint}


def ask_the_driver(call: Call, host: Host) -> Observation:
    driver = Driver(host.backend, str(host.library), host.index, context=False)
    torch.cuda.init()
    return {
        "stream-ordered pools": bool(driver.attribute(MEMORY_POOLS_ATTRIBUTE[host.backend])),
        "out of reach": [
            name for name in DRIVER_FUNCTIONS if not find_slots(name, host.backend, str(host.library))
        ],
    }
