"""Each experiment starts on an empty allocator, and leaves its readings in `found`.

Its lines may use every name in worker/readings.py.
"""

from gpucts_cases.allocator.steps.experiments import arguments, functions, history, options, pinned
from gpucts_cases.allocator.steps.experiments.base import Experiment

__all__ = ["Experiment", "arguments", "functions", "history", "options", "pinned"]
