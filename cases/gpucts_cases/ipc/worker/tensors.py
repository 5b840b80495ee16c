"""Makes the tensors of int64 words on which the steps work."""

import torch

from gpucts.host import Call, Host, Observation


def resize_or_allocate(
    storages: dict[int, torch.UntypedStorage], name: int, size: int
) -> torch.UntypedStorage:
    """A storage outlives its memory and is used again, as those of a sharded model are."""
    if name in storages:
        storages[name].resize_(size)
    else:
        storages[name] = torch.empty(size, dtype=torch.uint8, device="cuda").untyped_storage()
    return storages[name]


def as_words(rows: torch.Tensor) -> torch.Tensor:
    """Views each row as one int64. view() would raise for wrong strides before they could be reported."""
    per_word, words = 8 // rows.element_size(), rows.new_empty(0, dtype=torch.int64)
    offset, stride = rows.storage_offset() // per_word, rows.stride(0) // per_word or 1
    return words.set_(rows.untyped_storage(), offset, [len(rows)], [stride])


def make_empty_storage(call: Call, host: Host) -> Observation:
    """For the feature probe: torch does this when it receives an empty tensor."""
    torch.storage.TypedStorage(0, dtype=torch.int64, _internal=True)
    return {}
