"""The steps that end every program."""

from collections.abc import Iterator

from gpucts_cases.ipc.steps.base import IpcStep
from gpucts_cases.ipc.steps.messages import Receive
from gpucts_cases.ipc.steps.processes import Collect
from gpucts_cases.ipc.steps.tensors import Drop
from gpucts_reference.ipc.model import Model


def cleanup_steps(model: Model) -> Iterator[IpcStep]:
    """Each must be taken on the model before the next is asked for.

    A tensor that was sent counts as in use until it has been received and dropped.
    """
    yield from (Receive(tensor=name) for name in model.messages)
    yield from (Drop(tensor=name) for name in model.tensors)
    yield from (Collect(process=process) for process in model.running)
