"""Maps P and Q to torch's functions."""

from gpucts_cases.kits.elementwise.worker.runner import Runner, spellings

_FUNCTIONS = {"P": spellings("igamma", special="gammainc"), "Q": spellings("igammac", special="gammaincc")}
run = Runner(
    _FUNCTIONS,
    arguments=["a", "x"],
    differentiable=["x"],
    has_meta_kernels=True,
    replaceable={"P": "igamma", "Q": "igammac"},
)
