"""The timed jobs of segment_reduce. Their yardstick is the dense sum of the same data."""

import math

from gpucts.host import Call, Host, Observation
from gpucts_cases.kits.worker.timing import Job, time_in_turn, time_jobs, torch_waiter  # noqa: F401 - for scripts

SHORT = 16
LAYOUTS = {"one long": (1, 1), "few long": (16, 16), "skewed": (1, 16), "many short": (0, 1)}
"""For each layout: how many segments are long, and the divisor of the rows that gives their length.

The other rows make short segments.
"""
OTHER_DTYPES = ("float64", "bfloat16")
VARIANTS = ("offsets", "unsafe=False", *OTHER_DTYPES)
"""Each changes one thing about the usual call, which has lengths, unsafe=True and float32."""
_RATIO_LIMIT = 1000


def longest_segment(parameters: Call) -> int:
    count, divisor = LAYOUTS[parameters["layout"]]
    return int(parameters["size"] // parameters.get("columns", 1) // divisor) if count else SHORT


def job_of(parameters: Call, host: Host) -> Job:
    reduce, layout, columns = parameters["reduce"], parameters["layout"], parameters.get("columns")
    on = "" if host.backend == "cpu" else ', device="cuda"'
    count, divisor = LAYOUTS[layout]
    setup = ["torch.set_num_threads(1)", f"rows = size // {columns}" if columns else "rows = size"]
    lengths = []
    if count:
        lengths.append(f"torch.full(({count},), rows // {divisor}{on})")
    if count < divisor:
        short_rows = f"(rows - rows // {divisor})" if count else "rows"
        lengths.append(f"torch.full(({short_rows} // {SHORT},), {SHORT}{on})")
    setup.append(f"lengths = torch.cat([{', '.join(lengths)}])")
    # Values near 1 keep a long product away from subnormal numbers, which are slow on a CPU.
    shape = f"int(lengths.sum()), {columns or ''}".rstrip()
    variant = parameters.get("variant")
    dtype = f", dtype=torch.{variant}" if variant in OTHER_DTYPES else ""
    setup.append(f"data = torch.empty(({shape}){dtype}{on}).uniform_(0.999, 1.001)")
    name = f"{reduce}, {layout}, {f'{columns} columns' if columns else 'a vector'}"
    if variant:
        name += f", {variant}"
    if parameters.get("zeros"):
        setup.append("data[::2] = 0")
        name += " with zeros"
    bounds = "offsets" if variant == "offsets" else "lengths"
    if bounds == "offsets":
        setup.append("offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])")
    unsafe = variant != "unsafe=False"  # the validation waits for the GPU, which would hide a slower kernel
    work = f'torch.segment_reduce(data, "{reduce}", {bounds}={bounds}, unsafe={unsafe})'
    if parameters["backward"]:
        setup += ["torch.autograd.set_multithreading_enabled(False)", "leaf = data.detach().requires_grad_()"]
        setup += [f"output = {work.replace('data', 'leaf')}", "upstream = torch.ones_like(output)"]
        work = "torch.autograd.grad(output, leaf, upstream, retain_graph=True)"
    return Job(
        f"{'backward' if parameters['backward'] else 'forward'} {name}",
        "elements",
        tuple(setup),
        work,
        "data.sum()",
        "a dense sum",
        proportional=True,
        ratio_limit=math.inf if parameters.get("zeros") else _RATIO_LIMIT,
    )


def run(call: Call, host: Host) -> Observation:
    torch, wait = torch_waiter(host)
    return time_jobs(call, host, job_of, {"torch": torch}, wait)
