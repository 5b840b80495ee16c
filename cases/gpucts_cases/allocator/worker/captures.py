"""The ways in which a capture can fail."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpucts_cases.kits.worker.garbage import drop_traceback


class UserError(torch.cuda.OutOfMemoryError):
    """Raised inside a capture or a pool, as by a user's code."""


def is_capture_error(error: BaseException) -> bool:
    """Whether it is the driver's word on a capture, and not a failure of torch's own."""
    return bool(re.search(r"(CUDA|HIP)( driver)? error: .*captur", str(error)))


@contextmanager
def ignoring_capture_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_capture_error(error):
            raise
        drop_traceback(error)


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
