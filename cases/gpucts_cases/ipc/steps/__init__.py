"""The steps of a program of processes that share tensors. Their lines may use the names in worker/helpers.py.

A step's class registers itself, so a new module must be imported here.
"""

from gpucts_cases.ipc.steps import messages, processes, tensors
from gpucts_cases.ipc.steps.base import IpcStep

__all__ = ["IpcStep", "messages", "processes", "tensors"]
