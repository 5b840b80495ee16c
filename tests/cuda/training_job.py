"""Trains a small transformer on a GPU, and saves its memory snapshot for `gpucts run --trace`.

    python tests/cuda/training_job.py FILE [late] [wrapped] [graph] [no-frames]

It prints the peaks that torch reports, which the replay must reproduce.
"""

import sys

import torch

path, *choices = sys.argv[1:]


def record():
    torch.cuda.memory._record_memory_history(
        context=None if "no-frames" in choices else "all",
        stacks="python",
        max_entries=5000 if "wrapped" in choices else sys.maxsize,
    )


def loss_of(tokens):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        return torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


if "late" not in choices:
    record()
with torch.device("cuda"):
    layers = [torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(3)]
    model = torch.nn.Sequential(torch.nn.Embedding(8000, 512), *layers, torch.nn.Linear(512, 8000))
optimizer, uploads = torch.optim.AdamW(model.parameters()), torch.cuda.Stream()
for step, length in enumerate([256, 128, 384, 192, 448, 320, 512, 96]):
    if step == 3 and "late" in choices:
        record()
    with torch.cuda.stream(uploads):
        tokens = torch.randint(8000, (16, length)).pin_memory().to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(uploads)
    tokens.record_stream(torch.cuda.current_stream())
    loss_of(tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
if "graph" in choices:
    tokens = tokens.repeat(8, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss_of(tokens).backward()
    graph.replay()
    loss_of(tokens.repeat(2, 1)).backward()
torch.cuda.memory._dump_snapshot(path)
print(f"{path}: reserved {torch.cuda.max_memory_reserved()}, allocated {torch.cuda.max_memory_allocated()}")
