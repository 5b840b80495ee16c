"""Where a step's lines leave what they find, on whichever thread they run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpucts_cases.kits.worker.garbage import drop_traceback
from gpucts_reference.allocator.observation import Results, SideEffectKind

results = Results()
oom_messages: list[str] = []


@contextmanager
def keeping_the_oom_message() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        oom_messages.append(str(error))
        drop_traceback(error)


class StreamWatch:
    """Notes it if a step leaves another stream or GPU current."""

    def __init__(self) -> None:
        self.changes: list[SideEffectKind] = []

    def begin(self) -> None:
        self.before = torch.cuda.current_stream()

    def end(self) -> None:
        if (after := torch.cuda.current_stream()) != self.before:
            self.changes.append("current_stream" if after.device == self.before.device else "current_gpu")


stream_watch = StreamWatch()
