import torch

from gpucts.host import Call, Host, Observation


def evaluate(call: Call, host: Host) -> Observation:
    return {"length": torch.hypot(call["x"].to(host.torch_device), call["y"].to(host.torch_device))}
