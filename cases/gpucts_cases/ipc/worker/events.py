"""The interprocess events of one process."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import torch

EventMessage = tuple[int, bytes]


class Events:
    """A process's own event, and those of others that it has opened. Each is used again and again."""

    def __init__(self) -> None:
        self._events: dict[EventMessage | None, torch.cuda.Event] = {}

    def own(self) -> torch.cuda.Event:
        if None not in self._events:
            self._events[None] = torch.cuda.Event(interprocess=True)
        return self._events[None]

    def export(self, stream: torch.cuda.Stream | None = None) -> EventMessage:
        """Pickles its own event while that stream is current."""
        event = self.own()
        with torch.cuda.stream(stream):
            return os.getpid(), bytes(ForkingPickler.dumps(event))

    def opened(self, message: EventMessage) -> torch.cuda.Event:
        if message not in self._events:
            self._events[message] = pickle.loads(message[1])
        return self._events[message]

    def clear(self) -> None:
        self._events.clear()
