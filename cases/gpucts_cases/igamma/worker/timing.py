"""The timed jobs of igamma and igammac. Their yardstick is a copy of one argument."""

from gpucts.host import Call, Host, Observation
from gpucts_cases.kits.worker.timing import Job, time_in_turn, time_jobs, torch_waiter  # noqa: F401 - for scripts

FUNCTIONS = {"P": "igamma", "Q": "igammac"}
BRANCHES = {
    "lower series": (10, 3),
    "upper series": (0.5, 1.05),
    "continued fraction": (3.5, 10),
    "asymptotic": (100, 105),
    "lanczos": (10, 8),
}
"""For each of the kernel's methods, an a and an x at which both functions use it."""


def job_of(parameters: Call, host: Host) -> Job:
    function, branch, dtype = FUNCTIONS[parameters["function"]], parameters["branch"], parameters["dtype"]
    options = f"dtype=torch.{dtype}" + ("" if host.backend == "cpu" else ', device="cuda"')
    a, x = BRANCHES[branch]
    setup = (
        "torch.set_num_threads(1)",
        f"a = torch.full((size,), {a}, {options})",
        f"x = {x} * torch.linspace(0.99, 1.01, size, {options})",
    )
    work = f"torch.{function}(a, x)"
    return Job(
        f"{function}, {branch}, {dtype}", "elements", setup, work, "x.clone()", "a copy", proportional=True
    )


def run(call: Call, host: Host) -> Observation:
    torch, wait = torch_waiter(host)
    return time_jobs(call, host, job_of, {"torch": torch}, wait)
