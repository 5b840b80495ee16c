"""Where a step's lines leave what they find, on whichever thread they run."""

from dataclasses import dataclass
from typing import Literal

import torch

from gpucts_reference.allocator.observation import PeerView, SideEffectKind


@dataclass
class Results:
    copy: list[list[int]] | None = None
    child_status: int | Literal["a hang"] | None = None
    peer_view: PeerView | None = None
    pageable: bool = False
    invalid_capture_succeeded: bool = False


results = Results()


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
