"""Fixed programs: tours of the coverage goals, and situations that generated programs are too small for."""

from typing import Any, get_args

from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.ipc.steps.messages import Discard, Export, Receive, Share
from gpucts_cases.ipc.steps.processes import Collect, Exit, Fork, Kill
from gpucts_cases.ipc.steps.tensors import Add, Allocate, Drop, Wait
from gpucts_reference.allocator import MIB
from gpucts_reference.ipc.model import Kind, Layout


def allocate(tensor: int, process: int, words: int, **fields: Any) -> Allocate:
    return Allocate(tensor=tensor, process=process, words=words, **fields)


def share(tensor: int, name: int, **fields: Any) -> Share:
    return Share(tensor=tensor, name=name, **fields)


def drops(*names: int) -> list[Drop]:
    return [Drop(tensor=name) for name in names]


def share_each(sizes: list[int], owner: int) -> list[IpcStep]:
    """One process allocates tensors of so many words, and shares all of each with the other."""
    steps: list[IpcStep] = []
    for name, words in enumerate(sizes):
        steps += [allocate(name, owner, words), share(name, len(sizes) + name, count=words)]
    return steps


def _tour_from(owner: int) -> list[IpcStep]:
    """It ends with nothing held."""
    large = 45 * MIB // 8
    return [
        allocate(0, owner, 100),
        allocate(1, owner, large),
        share(1, 2, count=large),
        Add(tensor=1),
        Add(tensor=2),
        share(1, 3, start=3 * MIB, count=5000, stride=3, dtype="bfloat16"),
        Add(tensor=3),
        allocate(4, owner, large),
        share(4, 5, count=large, queued_write=True),
        Export(tensor=0, name=6, start=7, count=50, dtype="uint8"),
        *drops(0, 1),
        Collect(process=owner, by_oom=owner == 1),
        allocate(0, owner, 100),
        allocate(1, owner, large),
        Receive(tensor=6),
        *drops(2, 3),
        Collect(process=owner),
        allocate(2, owner, large),
        share(2, 3, count=large),
        Add(tensor=3),
        share(0, 7, count=100, empty_view=True),  # a storage that starts inside its chunk
        *drops(*range(8)),
        Collect(process=owner),
    ]


def tour() -> list[IpcStep]:
    """Reaches each coverage goal of two processes in both directions. Then it sends each form of view."""
    return [
        *_tour_from(0),
        *_tour_from(1),
        allocate(0, 0, 10),
        *(share(0, name, dtype="float64", kind=kind) for name, kind in enumerate(get_args(Kind), 1)),
        *(
            share(0, name, start=1, count=5, dtype="int32", layout=layout)
            for name, layout in enumerate(get_args(Layout), 5)
        ),
    ]


def _two_owners_in_turn() -> list[IpcStep]:
    """Two owners send to one reader, each twice, as actors send to a learner. It ends with nothing held."""
    return [
        allocate(0, 1, 1000),
        allocate(1, 2, 1000),
        *(share(tensor, name, to=0) for name, tensor in enumerate([0, 1, 0, 1], 2)),
        *drops(*range(6)),
        Collect(process=1),
        Collect(process=2),
    ]


def group_tour(can_exit: bool = True) -> list[IpcStep]:
    """Reaches the coverage goals of three processes."""
    waits: tuple[Wait, ...] = get_args(Wait)
    return [
        *_two_owners_in_turn(),
        allocate(0, 1, 1000),
        share(0, 1, count=1000, to=2),
        share(0, 2, count=1000, to=0, queued_write=True, other_stream=True),
        *(Add(tensor=name, waiter=name, wait=wait) for wait in (*waits, waits[0]) for name in (1, 0)),
        *(Add(tensor=0, waiter=2, wait=wait, waiters_event=True) for wait in waits),
        *(Add(tensor=0, waiter=2, waiters_event=whose, new_events=True) for whose in (True, False, False)),
        # A forked child must not release its parent's import.
        allocate(3, 1, 1000),
        share(3, 4, count=1000, to=2),
        Drop(tensor=3),
        Fork(process=2),
        Collect(process=1),
        allocate(3, 1, 1000),
        share(3, 5, count=1000, to=2),
        *drops(3, 5),
        # The owner must not reuse memory that the reader is still writing.
        Drop(tensor=4, queued_write=True),
        allocate(3, 1, 1000),
        Drop(tensor=3),
        Export(tensor=0, name=3),
        Discard(tensor=3),
        # An owner ends, and then a process that is both owner and reader.
        allocate(3, 2, 1000),
        share(3, 4, to=0),
        Exit(process=2) if can_exit else Kill(process=2),
        Add(tensor=0),
        Drop(tensor=4),
        allocate(3, 0, 1000),
        share(3, 4),
        Kill(process=1),
        Add(tensor=3),
        Drop(tensor=2),
    ]


def large_tensor(words: int) -> list[IpcStep]:
    """All of a tensor is shared and written by the reader, and so is a view of its far end."""
    return [
        allocate(0, 0, 3 * MIB),
        allocate(1, 0, words),
        share(1, 2, count=words),
        Add(tensor=2),
        share(1, 3, start=words - 1000, count=1000, dtype="uint8"),
        Add(tensor=3),
        Add(tensor=1),
        Drop(tensor=1),
        Collect(process=0),
    ]


def far_into_a_segment(words: int) -> list[IpcStep]:
    """The shared tensor is cut from a cached block, behind a tensor of this size."""
    return [
        allocate(0, 0, words + MIB, unwritten=True),
        Drop(tensor=0),
        allocate(0, 0, words, unwritten=True),
        allocate(1, 0, MIB // 2),
        share(1, 2, count=MIB // 2),
        Add(tensor=2),
    ]


def behind_a_margin(words: int) -> list[IpcStep]:
    """All of a large storage is imported, and only its end is used."""
    return [
        allocate(8, 0, 1000, margin=words),
        share(8, 9, count=1000),
        Add(tensor=9),
        *drops(9, 8),
        Collect(process=0),
    ]


def many_messages(batches: int) -> list[IpcStep]:
    """A reader keeps one tensor while thousands of others come and go, as a data loader's batches do."""
    steps: list[IpcStep] = [allocate(10, 0, 10), share(10, 11, count=10), Drop(tensor=10)]
    for _ in range(batches):
        # torch's cache of imports begins with room for fewer than 150 storages.
        steps += [allocate(12, 0, 10), share(12, 13, times=2000, small_tensors=150)]
        steps += [*drops(13, 12), Collect(process=0)]
    return [*steps, Drop(tensor=11), Collect(process=0)]


def flat_buffer(views: int) -> list[IpcStep]:
    """A model's weights are shared as views of one buffer. The next share finds all their events in use."""
    return [
        allocate(4, 1, 1000),
        share(4, 5, times=views, dtype="bfloat16", kind="parameter"),
        allocate(6, 1, 1000),
        share(6, 7, count=1000, queued_write=True),
        Drop(tensor=4),
        Collect(process=1),
        Drop(tensor=5),
        Collect(process=1),
    ]


def many_tensors(count: int) -> list[IpcStep]:
    """A model's weights are all shared at once. Each takes half of a small segment."""
    return [
        *(allocate(name, 0, MIB // 8) for name in range(count)),
        *(share(name, count + name, count=MIB // 8) for name in range(0, count, 2)),
    ]
