"""Worker side: a process that has not used the GPU yet, and the child that it forks."""

import multiprocessing
from operator import attrgetter

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps.needs import IDLE_FUNCTIONS, path_of


def ask_and_fork(call: Call, host: Host) -> Observation:
    host.need(*(IDLE_FUNCTIONS[name] for name in call["functions"]))
    for name in call["functions"]:
        attrgetter(path_of(name))(torch)()
    ours, theirs = multiprocessing.Pipe()

    def use_the_gpu() -> None:
        try:
            theirs.send(torch.tensor([call["word"]]).to(host.torch_device).cpu().item())
        except RuntimeError as error:  # for the harness to see, since the GPU may only be full
            theirs.send(error)

    (child := multiprocessing.get_context("fork").Process(target=use_the_gpu)).start()
    theirs.close()
    answer = ours.recv()
    child.join()
    if isinstance(answer, RuntimeError):
        raise answer
    return {"word": answer, "exit status": child.exitcode}
