"""Worker side: a process that has not used the card yet, and the child that it forks."""

import multiprocessing

import torch

from gpucts.host import Call, Host, Observation


def ask_and_fork(call: Call, host: Host) -> Observation:
    host.need(*("pinned statistics" for name in call["functions"] if name.startswith("host_")))
    for name in call["functions"]:
        getattr(torch.cuda, name)()
    ours, theirs = multiprocessing.Pipe()

    def use_the_card() -> None:
        try:
            theirs.send(torch.tensor([call["word"]]).to(host.torch_device).cpu().item())
        except RuntimeError as error:  # for the harness to see, since the card may only be full
            theirs.send(error)

    (child := multiprocessing.get_context("fork").Process(target=use_the_card)).start()
    theirs.close()
    answer = ours.recv()
    child.join()
    if isinstance(answer, RuntimeError):
        raise answer
    return {"word": answer, "exit status": child.exitcode}
