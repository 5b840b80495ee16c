"""What can be checked on a device, and why the rest cannot."""

from gpucts.devices import Device
from gpucts.subsystem import Prober, Support
from gpucts_cases.rtc import find_compiler
from gpucts_cases.vmm.probe import CALLS_SINCE
from gpucts_cases.vmm.regimes import BY_FEATURE

ASK_SUPPORT = "gpucts_cases.vmm.probe:ask_support"
TRY_CONVENTIONS = "gpucts_cases.vmm.probe:try_conventions"

_FEATURES = ("mappings", "retain", "fd export", "fd sharing", "enforcement", "kernels", "peer access")
_LINUX = "Linux's memfd, mmap and mprotect in place of a GPU driver"
_LIBRARY = {"cuda": "the CUDA driver API", "rocm": "HIP"}
_HIP_SHARES_SINCE = (6, 2)


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        cannot = {
            "kernels": "the stand-in runs none",
            "peer access": "not covered: the stand-in is one device",
        }
        return _support(device, cannot, {}, _LINUX)
    found = probe(ASK_SUPPORT, {})
    version = tuple(found["version"])
    if version < CALLS_SINCE[device.backend]:
        return Support(
            _too_old("the virtual memory calls need", device, version, CALLS_SINCE[device.backend])
        )
    if not found["supported"]:
        return Support("the driver says that this card has no virtual memory management")
    cannot, findings = {}, {}
    if device.backend == "rocm" and version < _HIP_SHARES_SINCE:
        cannot["fd export"] = cannot["fd sharing"] = _too_old("it needs", device, version, _HIP_SHARES_SINCE)
    elif device.backend == "rocm":
        findings["fd_convention"] = probe(TRY_CONVENTIONS, {})["convention"]
        if findings["fd_convention"] == "none":
            cannot["fd sharing"] = "no import gives the exported contents; see the case vmm.fd_convention"
    if device.stand_in:
        cannot["kernels"] = f"none run on the stand-in ({device.stand_in})"
        cannot["enforcement"] = f"the stand-in records access but does not enforce it ({device.stand_in})"
    elif device.backend == "rocm" and not find_compiler("rocm", str(device.library)):
        cannot["kernels"] = f"no hiprtc was found beside {device.library}"
    else:
        findings["kernel_target"] = device.environment["architecture"]
    if found["peers"]:
        findings["peer_card"] = str(found["peers"][0])
    else:
        cannot["peer access"] = "not covered: no second card can reach this one's memory"
    return _support(device, cannot, findings, None)


def _too_old(subject: str, device: Device, version: tuple[int, ...], needed: tuple[int, int]) -> str:
    wanted, found = (".".join(map(str, numbers)) for numbers in (needed, version))
    return f"{subject} {_LIBRARY[device.backend]} {wanted} or later; this is {found}"


def _support(
    device: Device, cannot: dict[str, str], findings: dict[str, str], stand_in: str | None
) -> Support:
    can = [feature for feature in _FEATURES if feature not in cannot]
    # On most HIP releases a known defect steers every sequence with a Retain away.
    required = [feature for feature in can if (feature, device.backend) != ("retain", "rocm")]
    regimes = [regime for feature in required for regime in BY_FEATURE.get(feature, ())]
    return Support(can=can, cannot=cannot, stand_in=stand_in, findings=findings, regimes=regimes)
