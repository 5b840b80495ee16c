"""The full script for a failure: the input and the worker's own code, in one file that needs only torch."""

import textwrap
from dataclasses import replace
from typing import Any

import numpy as np

from gpucts.diagnosis.bundle import bundle
from gpucts.diagnosis.fingerprint import fingerprint
from gpucts.engine.results import Failure
from gpucts.host import Host, Observation, Unsupported
from gpucts.listing import NOT_DEBUGGED, comment, setting
from gpucts.repro import codec
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch
from gpucts.workers import locate

_LISTED_ELEMENTS = 256

_UNPACK = """
def unpacked(text, dtype, shape):
    import base64, zlib

    content = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(content, dtype=dtype).reshape(shape)
"""

_MAIN = """
def library_of(backend):
    import ctypes, glob, sys

    if backend != "rocm":
        return {{"cuda": "libcuda.so.1"}}.get(backend)
    in_wheels = glob.glob(sys.prefix + "/lib/*/*/*/lib/libamdhip64.so*")
    names = [*in_wheels, "libamdhip64.so", *(f"libamdhip64.so.{{major}}" for major in range(9, 4, -1))]
    for mode in os.RTLD_NOLOAD, os.RTLD_LOCAL:  # the one that torch has loaded comes first
        for name in names:
            try:
                ctypes.CDLL(name, mode)
                return name
            except OSError:
                pass
    return "libamdhip64.so"


if __name__ == "__main__":
    import faulthandler, pprint, sys, traceback

    sys.excepthook = traceback.print_exception  # the default hook cannot show the lines of embedded modules
    sys.stdout.reconfigure(errors="backslashreplace")
{guard}    host = {host}
    if len(sys.argv) > 1:
        host.backend, _, index = sys.argv[1].partition(":")
        host.index = int(index or 0)
    host.library = sys.argv[2] if len(sys.argv) > 2 else library_of(host.backend)
    try:
        observation = run_in_worker(CALL, host)
    except Unsupported as reason:
        print(f"This cannot run here: {{reason}}")
        sys.exit(2)
    pprint.pprint(observation, compact=True, sort_dicts=False)
"""

_GUARDS = {
    "crash": f"""    # So that a crash gives status 1. A debugger would stay in the parent, and see nothing.
    if {NOT_DEBUGGED} and os.fork():
        status = os.waitstatus_to_exitcode(os.wait()[1])
        sys.exit(status if status in (0, 2) else 1)
""",
    "hang": "    faulthandler.dump_traceback_later({seconds:g}, exit=True)\n",
}

_CHECK_VALUE = """    got = observation{keys}{index}
    got = got.item() if hasattr(got, "item") else got
    if {test}:
        sys.exit({name!r} + f" is still wrong: {{got!r}}")
    print("This value is right here.")
"""

_ASK_THE_READER = "Compare this with the failure at the top, or use `gpucts replay`."
_FINGERPRINT_TEST = "if fingerprint(observation) =="
_COMPARE = """    {test} {fingerprint}:
        sys.exit("These results are identical to those of the failure.")
    print({ask!r})
    sys.exit(2)
"""
_EXITS_BY_CHECK = "The script exits 1 if the failure shows, and 0 if it does not."
_EXITS_BY_COMPARISON = (
    "The script prints its results, and exits 1 if they are exactly those of the failure. "
    "Otherwise it exits 2: it cannot tell right results from other wrong ones."
)
FAULTS = "It faults the GPU on purpose."


def exit_status(source: str) -> str:
    """Returns a sentence that explains the exit status of this script, whether short or full."""
    return _EXITS_BY_COMPARISON if _FINGERPRINT_TEST in source else _EXITS_BY_CHECK


def write(checked: Property, failure: Failure, host: Host, message: str, hang_seconds: float = 60) -> str:
    final_check = _final_check(failure.mismatches[0], failure.observation)
    header = ["A gpucts reproducer.", "", *message.splitlines(), ""]
    header += ["Usage: python THIS_FILE [cpu | cuda:N | rocm:N] [LIBRARY]", exit_status(final_check)]
    header += ["On a host that cannot run this input, it says so and exits 2."]
    if checked.faults_gpu(failure.call, host.backend):
        header.append(FAULTS)
    literal = _literal(failure.call)
    needed = {"Host": locate(Host), "Unsupported": locate(Unsupported), "run_in_worker": locate(checked.run)}
    if _FINGERPRINT_TEST in final_check:
        needed["fingerprint"] = locate(fingerprint)
    parts = [
        "\n".join(map(comment, header)),
        "import os\nfrom math import inf, nan",
        "\n".join(setting(checked.worker(failure.call).environment)),
        "import torch" if "torch." in literal else "",
        _UNPACK if "unpacked(" in literal else "",
        f"CALL = {literal}",
        bundle(module for module, _ in needed.values()),
        "\n".join(f"{alias} = importlib.import_module({m!r}).{name}" for alias, (m, name) in needed.items()),
    ]
    guard = _GUARDS.get(failure.kind, "").format(seconds=hang_seconds)
    main = _MAIN.format(guard=guard, host=replace(host, library=None)) + final_check
    return "\n\n".join(part.strip() for part in [*parts, main] if part) + "\n"


def _final_check(mismatch: Mismatch, seen: Observation | None) -> str:
    if seen is None:
        return '    print("The call completes here.")\n'
    if not mismatch.at or not mismatch.still_wrong or not _observed(mismatch, seen):
        return _COMPARE.format(test=_FINGERPRINT_TEST, fingerprint=fingerprint(seen), ask=_ASK_THE_READER)
    keys = "".join(f"[{key!r}]" for key in mismatch.at)
    index = str(list(mismatch.index)) if mismatch.index else ""
    return _CHECK_VALUE.format(
        keys=keys, index=index, test=mismatch.still_wrong, name=mismatch.quantity + index
    )


def _observed(mismatch: Mismatch, seen: Observation) -> bool:
    """Returns whether the wrong value is in the observation itself, and was not derived from it."""
    value: Any = seen
    try:
        for key in mismatch.at:
            value = value[key]
        value = np.asarray(value)[mismatch.index] if mismatch.index else value
        return bool(value == mismatch.got or (value != value and mismatch.got != mismatch.got))
    except (LookupError, TypeError, ValueError):
        return False


def _literal(value: Any) -> str:
    if isinstance(value, np.ndarray):
        dtype = f"torch.{value.dtype.name}"
        if value.size > _LISTED_ELEMENTS:
            return f"unpacked({codec.pack(value.tobytes())!r}, {dtype}, {value.shape})"
        reshape = "" if value.size else f".reshape({value.shape})"
        return f"torch.tensor({value.tolist()!r}, dtype={dtype}){reshape}"
    if isinstance(value, np.generic):
        return _literal(value.item())
    if isinstance(value, dict):
        return _enclosed("{}", [f"{key!r}: {_literal(item)}" for key, item in value.items()])
    if isinstance(value, list | tuple):
        return _enclosed("[]", [_literal(item) for item in value])
    return repr(value)


def _enclosed(brackets: str, items: list[str]) -> str:
    line = ", ".join(items)
    if len(line) > 90:
        line = "\n" + textwrap.indent("".join(f"{item},\n" for item in items), "    ")
    return brackets[0] + line + brackets[1]
