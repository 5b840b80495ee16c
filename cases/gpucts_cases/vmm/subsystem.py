"""vmm's properties, and what can be checked on a device."""

from dataclasses import replace

from gpucts.devices import Device
from gpucts.host import Call
from gpucts.subsystem import WHOLE_CARD, Prober, Property, Shape, Subsystem, Support
from gpucts.workers import WorkerSpec
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.kits.leaks import LEAK_PROBLEMS, leak_worker
from gpucts_cases.kits.timing import with_timing
from gpucts_cases.kits.worker.counters import DEVICE_MEMORY
from gpucts_cases.vmm import facts, judge
from gpucts_cases.vmm.calls import (
    LEAKS_CALL,
    OUTSIDE_CONTRACT_CALL,
    SEQUENCE_CALL,
    TORCH_CHUNK,
    describe,
    invalid_steps_of,
    steps_of,
)
from gpucts_cases.vmm.goals import BY_FEATURE
from gpucts_cases.vmm.script import write_program
from gpucts_cases.vmm.shrink import simpler_sequences
from gpucts_cases.vmm.steps.ranges import Unmap
from gpucts_cases.vmm.timing import TIMED, TIMED_FACTS
from gpucts_cases.vmm.upgrade import UPGRADE
from gpucts_cases.vmm.worker import programs
from gpucts_cases.vmm.worker.probe import CALLS_SINCE, ask_support, try_conventions
from gpucts_reference.problems import problems_in
from gpucts_reference.vmm import problems
from gpucts_reference.vmm.contract import Kind

_FEATURES = (*BY_FEATURE, "fd export", "enforcement", "concurrency")
_QUANTITIES = (
    *("refusal", "access", "pattern", "mapped", "alignment", "overlap", "granularity", "new value"),
    *("retained handle", "enforcement", "survival", "fd import", "fd convention"),
    *("property type", "property location type", "property card", "property handle types"),
    *("fds", "address space", "device memory", "held back"),
)
_LINUX = "Linux's memfd, mmap and mprotect in place of a GPU driver"
_LIBRARY = {"cuda": "the CUDA driver API", "rocm": "HIP"}
_HIP_SHARES_SINCE = (6, 2)


def _worker(call: Call) -> WorkerSpec:
    steps, reads_gpu = steps_of(call), DEVICE_MEMORY in call.get("gauges", ())
    copies = 1 + call.get("concurrent_threads", 0)
    if reads_gpu:  # some rounds then take twice the memory
        copies += 1
    memory = facts.chunks_created(steps) * max(call["least_chunk"], TORCH_CHUNK) * copies
    uses_peer = any("peer access" in step.needs() for step in steps)
    spec = WorkerSpec(ONE_STREAM, memory=memory, uses_peer=uses_peer)
    return leak_worker(spec, reads_gpu) if "gauges" in call else spec


def _invalid_step_may_fault(call: Call, backend: str) -> bool:
    """CUDA checks a copy before it starts. HIP may copy by kernel, and a kernel's access is a fault."""
    ((step, violation),) = invalid_steps_of(call)
    if isinstance(step, Unmap):  # what is left mapped is then read, and nobody promises that it can be
        return True
    return violation.kind is Kind.FORBIDDEN and ("kernels" in step.needs() or backend == "rocm")


SEQUENCE = Property(
    name="sequence",
    run=programs.run_sequence,
    judge=judge.judge_sequence,
    describe=describe,
    simpler=simpler_sequences,
    facts=facts.of_call,
    worker=_worker,
    stateful=True,
    shape=SEQUENCE_CALL,
    script=write_program,
    shrink_draws=False,
)
LEAKS = replace(
    SEQUENCE, name="leaks", run=programs.run_repeatedly, judge=judge.judge_repeats, shape=LEAKS_CALL
)
OUTSIDE_CONTRACT = replace(
    SEQUENCE,
    name="outside_contract",
    run=programs.run_outside_contract,
    judge=judge.judge_outside_contract,
    simpler=lambda call, mismatch: (),
    shape=OUTSIDE_CONTRACT_CALL,
    faulting=_invalid_step_may_fault,
)
ENFORCEMENT = replace(OUTSIDE_CONTRACT, name="enforcement", run=programs.run_forbidden)
FD_CONVENTION = Property(
    name="fd_convention",
    run=try_conventions,
    judge=judge.judge_convention,
    shape=Shape,
    worker=lambda call: WorkerSpec(ONE_STREAM),
    describe=lambda call: (
        "vmm, fd convention\nexport a written chunk; import it by pointer, else by value; read it"
    ),
)


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        none = {"kernels": "the stand-in runs none", "peer access": "not covered: the stand-in is one device"}
        return _support(none, {}, _LINUX)
    found = probe(ask_support, {})
    version, since = tuple(found["version"]), CALLS_SINCE[device.backend]
    if version < since:
        return Support(_too_old("the virtual memory calls need", device, version, since))
    if not found["supported"]:
        return Support("the driver says that this GPU has no virtual memory management")
    cannot, findings = {}, {}
    if device.backend == "rocm":
        cannot["refused copies"] = "HIP may copy by kernel, so even asking could fault the GPU"
    if device.backend == "rocm" and version < _HIP_SHARES_SINCE:
        cannot["fd export"] = cannot["fd sharing"] = _too_old("it needs", device, version, _HIP_SHARES_SINCE)
    elif device.backend == "rocm":
        findings["fd_convention"] = probe(try_conventions, {})["convention"]
        if findings["fd_convention"] == "none":
            cannot["fd sharing"] = "no import gives the exported contents; see the case vmm.fd_convention"
    if device.stand_in:
        cannot["kernels"] = f"none run on the stand-in ({device.stand_in})"
    elif not found["compiles"]:
        cannot["kernels"] = f"no hiprtc was found beside {device.library}"
    else:
        findings["kernel_target"] = device.environment["architecture"]
    if found["peer access"]:
        findings["peer_card"] = str(device.peer)
    else:
        cannot["peer access"] = "not covered: there is no next GPU that can reach this one's memory"
    return _support(cannot, findings)


def _too_old(subject: str, device: Device, version: tuple[int, ...], needed: tuple[int, int]) -> str:
    wanted, found = (".".join(map(str, numbers)) for numbers in (needed, version))
    return f"{subject} {_LIBRARY[device.backend]} {wanted} or later; this is {found}"


def _support(cannot: dict[str, str], findings: dict[str, str], stand_in: str | None = None) -> Support:
    goals = [goal for feature in BY_FEATURE if feature not in cannot for goal in BY_FEATURE[feature]]
    return Support(cannot=cannot, stand_in=stand_in, findings=findings, regimes=goals)


def worker_group(case: str, profile: str) -> str:
    if case.startswith(("misuse", "enforced", "unspecified")):
        return "misuse"  # they can share a second process
    in_the_nightly = profile == "nightly" and case in ("rare_leaks", "thread_leaks", "refusal_leaks")
    return WHOLE_CARD if in_the_nightly or case.startswith("card_leaks") else ""


_PROPERTIES = [SEQUENCE, LEAKS, OUTSIDE_CONTRACT, ENFORCEMENT, FD_CONVENTION]
_UNTIMED = Subsystem(
    "vmm",
    _PROPERTIES,
    survey,
    facts.FACTS,
    needs_torch=False,
    features=_FEATURES,
    quantities=_QUANTITIES,
    lane=worker_group,
    problems=[*problems_in(problems), *LEAK_PROBLEMS],
    upgrade=UPGRADE,
)
SUBSYSTEM = with_timing(_UNTIMED, TIMED, TIMED_FACTS)
