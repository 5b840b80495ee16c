"""The steps of a program of virtual memory calls. Their lines may use every name in worker/helpers.py.

A step's class registers itself, so a new module must be imported here.
"""

from gpucts_cases.vmm.steps import contents, handles, ranges, sharing
from gpucts_cases.vmm.steps.base import VmmStep

__all__ = ["VmmStep", "contents", "handles", "ranges", "sharing"]
