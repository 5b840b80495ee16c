"""The names that steps' lines and problems' assertions may use. A script copies those that it needs."""

# ruff: noqa: F401
import contextlib
import pickle
from multiprocessing.reduction import ForkingPickler

import torch

from gpucts_cases.ipc.worker.events import Events
from gpucts_cases.ipc.worker.observer import (
    MappingWatch,
    allocator_state,
    describe_import,
    handle_in,
    process_state,
    resources_held,
)
from gpucts_cases.ipc.worker.process import Process, fork_and_wait
from gpucts_cases.ipc.worker.tensors import as_words, resize_or_allocate
from gpucts_cases.kits.steps.threads import Threads
from gpucts_cases.kits.worker.descriptors import use_up_descriptors
from gpucts_cases.kits.worker.gpu import gpu_counter
from gpucts_cases.kits.worker.kernels import Copies, Kernels, OneWordKernels
from gpucts_cases.kits.worker.remote import Remote
