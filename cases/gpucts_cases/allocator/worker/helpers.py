"""The names that steps' lines and problems' assertions may use. A script copies those that it needs."""

# ruff: noqa: F401
import gc

import torch

from gpucts_cases.allocator.worker.blocks import addresses, empty, ones, raw_block, streams_of
from gpucts_cases.allocator.worker.captures import UserError, ignoring_capture_errors, is_capturing
from gpucts_cases.allocator.worker.contents import sample, stretches, write
from gpucts_cases.allocator.worker.dlpack import import_and_drop, refuse_export
from gpucts_cases.allocator.worker.fault_injector import FaultInjector
from gpucts_cases.allocator.worker.forking import fork_and_drop
from gpucts_cases.allocator.worker.limits import FullGpu, MemoryLimit
from gpucts_cases.allocator.worker.mappings import chunk_access, driver_of, view_from_peer
from gpucts_cases.allocator.worker.observer import Observer
from gpucts_cases.allocator.worker.pinned import (
    bytes_ever_pinned,
    host_checksum,
    is_pinned,
    pinned_addresses,
    pinned_statistics,
)
from gpucts_cases.allocator.worker.pluggable import pluggable_allocator_of
from gpucts_cases.allocator.worker.pools import (
    enter_pool,
    leave_pool,
    listed_segments,
    pool_numbers,
    restore_checkpoint,
    take_checkpoint,
)
from gpucts_cases.allocator.worker.releases import (
    count_fds,
    fd_counts,
    resources_in_use,
    returns_beside_a_live_block,
)
from gpucts_cases.allocator.worker.results import keeping_the_oom_message, oom_messages, results, stream_watch
from gpucts_cases.allocator.worker.row_sums import BUSY_CYCLES, RowSums
from gpucts_cases.allocator.worker.snapshots import (
    allocation_counts,
    awaits_its_streams,
    block_at,
    current_options,
    read_segments,
    read_trace,
    replay_trace,
    restart_trace,
    segment_at,
    statistic,
    take_oom_observer_calls,
)
from gpucts_cases.kits.steps.threads import Threads
from gpucts_cases.kits.worker.gpu import gpu_counter, segment_kinds
from gpucts_cases.kits.worker.kernels import Copies, Kernels, OneWordKernels
from gpucts_cases.kits.worker.slow_work import keep_busy
from gpucts_reference.allocator.figures import wrong_pinned_figures
from gpucts_reference.allocator.ledger import check_tiling
from gpucts_reference.allocator.oom_messages import advises_expandable_segments, figures_in
from gpucts_reference.allocator.problems.accounts import (
    BlockOnlyInOneAccount,
    FreeNotRequested,
    MappedTwice,
    NotMapped,
    RangeOnlyInOneAccount,
    StillInUse,
)
from gpucts_reference.allocator.spans import covers, first_overlap
