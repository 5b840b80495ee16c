"""A sequence as a short script in plain ctypes, for either vendor's library."""

from collections.abc import Iterator

from gpucts.listing import Listing, NoListing
from gpucts_cases.driver import ACCESS
from gpucts_reference.vmm import Model, Step

_OPENING = """\
import ctypes.util, glob
amd = [*glob.glob(sys.prefix + "/lib/*/*/*/lib/libamdhip64.so*"), ctypes.util.find_library("amdhip64")]
default = amd[0] if os.path.exists("/dev/kfd") else "libcuda.so.1"
library, word = ctypes.CDLL(sys.argv[1] if sys.argv[1:] else default), ctypes.c_uint64
hip = hasattr(library, "hipInit")
def status(name, *arguments):
    function = library["hip" + name if hip else "cu" + name + "_v2" * ("Memcpy" in name or "Info" in name)]
    return function(*(word(each) if isinstance(each, int) else each for each in arguments))
def call(name, *arguments):
    if error := status(name, *arguments): raise RuntimeError(f"{{name}} returned {{error}}")
def get(name, *arguments):
    call(name, ctypes.byref(result := word()), *arguments)
    return result.value
call("Init", 0)
call("SetDevice", {card}) if hip else call("CtxSetCurrent", get("DevicePrimaryCtxRetain", {card}))
card, kind = struct.pack("2i", 1, {card}), lambda shareable: struct.pack("4i16x", 1, shareable, 1, {card})
granule = get("MemGetAllocationGranularity", kind(0), 0)
chunk = -(-{least} // granule) * granule"""
_HELPERS = {
    "pattern(": 'pattern = lambda *numbers: b"".join(random.Random(n).randbytes(chunk) for n in numbers)',
    "read(": """\
def read(address, size):
    call("DeviceSynchronize" if hip else "CtxSynchronize")
    call("MemcpyDtoH", found := ctypes.create_string_buffer(size), address, size)
    return found.raw""",
    "as_fd(": """\
by_pointer = hip and get("RuntimeGetVersion") < {by_value_since}
as_fd = lambda fd: ctypes.byref(ctypes.c_int(fd)) if by_pointer else fd""",
}
_TWO_PROCESSES = """\
ends, me = socket.socketpair() + socket.socketpair(), int(not os.fork())
turn, link, ends = ends[me], ends[2 + me], None
def on(process):  # the two take turns, a line at a time
    turn.send(b".")
    return process == me if turn.recv(1) else sys.exit(1)"""
_GAUGES = {
    "device memory": ('-get("MemGetInfo", ctypes.byref(word()))', "chunk"),
    "address space": ('int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE', "chunk"),
    "fds": ('len(os.listdir("/proc/self/fd"))', "1"),
}
_LEAK_ROUNDS = 200


def _chunks(count: float) -> str:
    return "chunk" if count == 1 else f"{count:.12g} * chunk" if count % 1 == 0 else f"int({count!r} * chunk)"


class _Writer:
    def __init__(self) -> None:
        self.model = Model()
        self._names: dict[tuple[str, str], str] = {}

    def name(self, kind: str, name: str) -> str:
        """Those in a call are outside text."""
        return self._names.setdefault((kind, name), f"{kind}{sum(other == kind for other, _ in self._names)}")

    def address(self, reservation: str, at: float) -> str:
        return self.name("base", reservation) + f" + {_chunks(at)}" * bool(at)

    def lines(self, step: Step) -> Iterator[tuple[int, str]]:
        """Each with the process that takes it."""
        if step["op"] == "exit" or any(map(step.get, ("thread", "card", "instead", "cut", "times"))):
            raise NoListing
        if step["op"] == "send":
            yield step["process"], f'socket.send_fds(link, [b"."], [{self.name("fd", step["fd"])}])'
            yield 1 - step["process"], f"{self.name('fd', step['copy'])} = socket.recv_fds(link, 1, 1)[1][0]"
        elif line := self._line(step):
            yield step["process"], line
        self.model.apply(step)

    def _line(self, step: Step) -> str:
        size, reservation = _chunks(step.get("chunks", 1)), step.get("reservation", "")
        at = self.address(reservation, step.get("at", 0)) if reservation else ""
        handle, fd = (self.name(key, step[key]) if key in step else "_" for key in ("handle", "fd"))
        match step["op"]:
            case "reserve":
                other = self.model.reservations.get(step.get("after", ""))
                hint = self.address(step["after"], other.chunks - step.get("back", 0)) if other else 0
                hint = f"({hint}) & -{step['alignment']}" if other and step.get("alignment") else hint
                return f'{at} = get("MemAddressReserve", {size}, {step.get("alignment", 0)}, {hint}, 0)'
            case "create":
                return f'{handle} = get("MemCreate", {size}, kind({int(step["shareable"])}), 0)'
            case "set_access":
                flags = f'card + struct.pack("i", {ACCESS[step["access"]]})'
                return f'call("MemSetAccess", {at}, {size}, {flags}, 1)  # {step["access"]}'
            case "write":
                numbers = ", ".join(str(step["pattern"] + n) for n in range(step["chunks"]))
                return f'call("MemcpyHtoD", {at}, pattern({numbers}), {size})'
            case "read":
                right = [
                    *map(
                        self.model.reservations[reservation].pattern_at,
                        range(step["at"], step["at"] + step["chunks"]),
                    )
                ]
                return (
                    ""
                    if None in right
                    else f"assert read({at}, {size}) == pattern({', '.join(map(str, right))})"
                )
            case "get_access":
                return self.assertion(reservation, int(step["at"]), "access")
            case "trespass":
                return self.refused(step | {"op": step["to"]})
        return {
            "address_free": f'call("MemAddressFree", {at}, {size})',
            "release": f'call("MemRelease", {handle})',
            "map": f'call("MemMap", {at}, {size}, 0, {handle}, 0)',
            "unmap": f'call("MemUnmap", {at}, {size})',
            "retain": f'{handle} = get("MemRetainAllocationHandle", {at})',
            "export": f'{fd} = get("MemExportToShareableHandle", {handle}, 1, 0)',
            "import": f'{handle} = get("MemImportFromShareableHandle", as_fd({fd}), 1)',
            "close": f"os.close({fd})",
        }.get(step["op"], "")

    def refused(self, step: Step) -> str:
        at = self.address(step["reservation"], step["at"])
        size = _chunks(step["chunks"]) if step.get("chunks", 1) > 1 else 4096
        copy = (
            f'"MemcpyHtoD", {at}, bytes({size})'
            if step["op"] == "write"
            else f'"MemcpyDtoH", ctypes.create_string_buffer({size}), {at}'
        )
        return f'assert status({copy}, {size}) or status("DeviceSynchronize" if hip else "CtxSynchronize")'

    def assertion(self, name: str, chunk: int, key: str) -> str:
        reservation, at = self.model.reservations[name], self.address(name, chunk)
        if (mapping := reservation.mapping_at(chunk)) is None:
            return f'assert status("MemRetainAllocationHandle", ctypes.byref(word()), {at}), "it is mapped"'
        if (
            key == "access"
            or (number := reservation.pattern_at(chunk)) is None
            or mapping.access[0] == "none"
        ):
            return f'assert get("MemGetAccess", card, {at}) == {ACCESS[mapping.access[0]]}'
        return f"assert read({at}, chunk) == pattern({number})"

    def tidying(self) -> Iterator[Step]:
        model = self.model
        for name, reservation in [*model.reservations.items()]:
            place = {"process": reservation.process, "reservation": name}
            yield from (
                {"op": "unmap", **place, "at": one.at, "chunks": one.chunks}
                for one in [*reservation.mappings]
            )
            yield {"op": "address_free", **place, "chunks": reservation.chunks}
        yield from (
            {"op": "release", "process": one.process, "handle": name}
            for name, one in [*model.handles.items()]
        )
        yield from ({"op": "close", "process": one.process, "fd": name} for name, one in [*model.fds.items()])


def write(listing: Listing) -> None:
    """A read or write by kernel is written as a copy."""
    call, at, writer = listing.call, listing.mismatch.at, _Writer()
    if (
        listing.host.backend == "cpu"
        or call.keys() & {"misuse", "rivals"}
        or call.get("last", {}).get("by") == "kernel"
    ):
        raise NoListing
    gauges = at[1:2] if at[:1] == ("leaks",) else ()
    repeats = call.get("reuse") or _LEAK_ROUNDS * bool(gauges or "gauges" in call)
    steps = call["steps"][: int(at[1]) + 1] if at[:1] == ("steps",) and not repeats else call["steps"]
    lines = [line for step in steps for line in writer.lines(step)]
    if repeats or at[:1] == ("ended by",):
        lines += [line for step in writer.tidying() for line in writer.lines(step)]
    elif at[:1] == ("steps",) and at[2] == "state":
        name = str(at[3])
        lines.append(
            (writer.model.reservations[name].process, writer.assertion(name, int(at[4]), str(at[5])))
        )
    elif listing.mismatch.quantity == "alignment":
        start = writer.address(steps[-1]["reservation"], 0)
        lines.append((steps[-1]["process"], f"assert {start} % {steps[-1]['alignment']} == 0, hex({start})"))
    elif "last" in call and listing.mismatch.quantity == "enforcement":
        lines.append((1, writer.refused(call["last"])))
    lines = [line for line in lines if not (call.get("keeps_reservations") and "MemAddressFree" in line[1])]
    listing.raises = " returned " if listing.mismatch.quantity == "refusal" else listing.raises
    two = len({process for process, _ in lines}) > 1
    body = [f"if on({process}): {line}" if two else line for process, line in lines]
    if repeats:
        body = [f"for _ in range({repeats}):", *(f"    {line}" for line in body)]
    for gauge in gauges:
        level, unit = _GAUGES[str(gauge)]
        body = [f"used = lambda: {level}", "before = used()", *body]
        body.append(f"assert used() - before < {repeats // 2} * {unit}, used() - before")
    body += ["on(0)", "sys.exit(0 if me else os.wait()[1] != 0)"] * two
    listing.add(*_TWO_PROCESSES.splitlines() * two)
    listing.add(*_OPENING.format(card=listing.host.index, least=call["least_chunk"]).splitlines())
    helpers = "\n".join(helper for name, helper in _HELPERS.items() if any(name in line for line in body))
    since = 70000000 if listing.host.findings.get("fd_convention") == "value" else 70100000  # 7.0 has either
    listing.add(*helpers.format(by_value_since=since).splitlines(), "", *body)
