"""Asks the CUDA runtime and driver what no header promises, and prints the answers as JSON.

Run on a card, it gives the sample card/probe.json, which the stand-in must equal. torch only makes delays.
"""

import ctypes
import json
import multiprocessing
import os
import re
import sys
import threading
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path

import torch

MIB = 1 << 20
CHUNK = 2 * MIB
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
SHARED_EVENT = 6  # interprocess, and without timing

ctypes.CDLL(re.search(r"/\S*libcudart[-\w]*\.so\S*", Path("/proc/self/maps").read_text())[0], os.RTLD_GLOBAL)
ctypes.CDLL("libcuda.so.1", os.RTLD_GLOBAL)
LIBRARIES = ctypes.CDLL(None)


class Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def call(name, *arguments):
    status = LIBRARIES[name](*(c_uint64(each) if isinstance(each, int) else each for each in arguments))
    LIBRARIES.cudaGetLastError()
    return status


def made(name, *arguments, kind=c_uint64):
    result = kind()
    assert (status := call(name, byref(result), *arguments)) == 0, (name, status)
    return getattr(result, "value", result)


def stream():
    return made("cudaStreamCreateWithPriority", 1, 0)


def event(flags=2):
    return made("cudaEventCreateWithFlags", flags)


def busy(on=None, cycles=100_000_000):
    with torch.cuda.stream(torch.cuda.ExternalStream(on := on or stream())):
        torch.cuda._sleep(cycles)
    return on


def read(address):
    byte = ctypes.c_ubyte()
    return call("cudaMemcpy", byref(byte), address, 1, 4) or f"byte {byte.value}"


PROPERTIES = (c_int * 8)(1, 1, 1, 0)
READ_WRITE = (c_int * 3)(1, 0, 3)


def mapped_chunk():
    address, handle = made("cuMemAddressReserve", CHUNK, 0, 0, 0), made("cuMemCreate", CHUNK, PROPERTIES, 0)
    assert not call("cuMemMap", address, CHUNK, 0, handle, 0) + call(
        "cuMemSetAccess", address, CHUNK, READ_WRITE, 1
    )
    return address, handle


def actions():
    """Each is made ready first, and can then be called once."""
    out, host = byref(c_uint64()), ctypes.create_string_buffer(64)
    device, pinned = made("cudaMalloc", CHUNK), made("cudaHostAlloc", 4096, 0)

    def recorded():
        call("cudaEventRecord", done := event(), stream())
        return done

    return {
        "cudaMalloc": lambda _: ("cudaMalloc", out, CHUNK),
        "cudaFree": lambda _: ("cudaFree", made("cudaMalloc", CHUNK)),
        "cudaFree of nothing": lambda _: ("cudaFree", 0),
        "cudaHostAlloc": lambda _: ("cudaHostAlloc", out, 4096, 0),
        "cudaFreeHost": lambda _: ("cudaFreeHost", made("cudaHostAlloc", 4096, 0)),
        "cudaMemGetInfo": lambda _: ("cudaMemGetInfo", out, out),
        "cudaIpcGetMemHandle": lambda _: ("cudaIpcGetMemHandle", byref(Handle()), device),
        "cudaDeviceSynchronize": lambda _: ("cudaDeviceSynchronize",),
        "synchronize this stream": lambda this: ("cudaStreamSynchronize", this),
        "synchronize another stream": lambda _: ("cudaStreamSynchronize", stream()),
        "synchronize the default stream": lambda _: ("cudaStreamSynchronize", 0),
        "query this stream": lambda this: ("cudaStreamQuery", this),
        "query another stream": lambda _: ("cudaStreamQuery", stream()),
        "query an earlier event": lambda _: ("cudaEventQuery", recorded()),
        "query a new event": lambda _: ("cudaEventQuery", event()),
        "synchronize an earlier event": lambda _: ("cudaEventSynchronize", recorded()),
        "wait for an earlier event": lambda this: ("cudaStreamWaitEvent", this, recorded(), 0),
        "wait for a new event": lambda this: ("cudaStreamWaitEvent", this, event(), 0),
        "cudaEventCreateWithFlags": lambda _: ("cudaEventCreateWithFlags", out, 2),
        "cudaMemcpy": lambda _: ("cudaMemcpy", host, device, 8, 4),
        "copy from pageable memory": lambda this: ("cudaMemcpyAsync", device, host, 8, 4, this),
        "copy to pageable memory": lambda this: ("cudaMemcpyAsync", host, device, 8, 4, this),
        "copy to pinned memory": lambda this: ("cudaMemcpyAsync", pinned, device, 8, 4, this),
        "cudaMemsetAsync": lambda this: ("cudaMemsetAsync", device, 0, 8, this),
        "cuMemCreate": lambda _: ("cuMemCreate", out, CHUNK, PROPERTIES, 0),
        "cuMemSetAccess": lambda _: ("cuMemSetAccess", mapped_chunk()[0], CHUNK, READ_WRITE, 1),
        "cuMemUnmap": lambda _: ("cuMemUnmap", mapped_chunk()[0], CHUNK),
        "cuMemRelease": lambda _: ("cuMemRelease", made("cuMemCreate", CHUNK, PROPERTIES, 0)),
    }


def in_a_thread(arguments):
    results = []
    thread = threading.Thread(target=lambda: (call("cudaSetDevice", 0), results.append(call(*arguments))))
    thread.start()
    thread.join()
    return results[0]


def as_relaxed(arguments):
    call("cudaThreadExchangeStreamCaptureMode", byref(mode := c_int(RELAXED)))
    status = call(*arguments)
    call("cudaThreadExchangeStreamCaptureMode", byref(mode))
    return status


def captured(mode, this, during):
    """What `during` returned, the capture's status after it, and what ending the capture returned."""
    assert call("cudaStreamBeginCapture", this, mode) == 0
    result = during()
    call("cudaStreamIsCapturing", this, byref(status := c_int()))
    return [result, status.value, call("cudaStreamEndCapture", this, byref(c_void_p()))]


def captures():
    callers = {
        "global": (GLOBAL, lambda arguments: call(*arguments)),
        "relaxed": (RELAXED, lambda arguments: call(*arguments)),
        "global, by a relaxed thread": (GLOBAL, as_relaxed),
        "global, by another thread": (GLOBAL, in_a_thread),
        "thread-local, by another thread": (THREAD_LOCAL, in_a_thread),
    }
    for name, prepare in actions().items():
        for way, (mode, caller) in callers.items():
            arguments = prepare(this := stream())
            yield f"{name} in a capture ({way})", captured(mode, this, lambda: caller(arguments))  # noqa: B023
    this, side, device, inside = stream(), stream(), made("cudaMalloc", CHUNK), event()
    record, fill = ("cudaEventRecord", inside, this), ("cudaMemsetAsync", device, 1, 8, this)
    fork = [record, ("cudaStreamWaitEvent", side, inside, 0), (*fill[:-1], side)]
    spoil = ("cudaStreamSynchronize", this)
    for name, calls in {
        "query a captured event": [record, ("cudaEventQuery", inside)],
        "synchronize a captured event": [record, ("cudaEventSynchronize", inside)],
        "fork": fork,
        "fork and join": [*fork, ("cudaEventRecord", inside, side), ("cudaStreamWaitEvent", this, inside, 0)],
        "begin twice": [("cudaStreamBeginCapture", this, GLOBAL)],
        "go on when invalid": [
            spoil,
            fill,
            record,
            spoil,
            ("cudaMalloc", byref(c_void_p()), 8),
            ("cudaDeviceSynchronize",),
        ],
    }.items():
        yield f"{name} in a capture", captured(GLOBAL, this, lambda: [call(*each) for each in calls])  # noqa: B023
    captured(GLOBAL, this, lambda: call(*record))
    yield "query an event of an ended capture", call("cudaEventQuery", inside)
    yield "wait for an event of an ended capture", call("cudaStreamWaitEvent", side, inside, 0)
    yield "end no capture", call("cudaStreamEndCapture", this, byref(c_void_p()))
    yield "capture the default stream", call("cudaStreamBeginCapture", 0, GLOBAL)


def waiting():
    """The queued work touches no memory, so that nothing faults if a call does not wait."""
    for name, prepare in actions().items():
        arguments = prepare(this := stream())
        busy(this)
        yield (
            f"{name} under queued work: status, waited",
            [call(*arguments), call("cudaStreamQuery", this) == 0],
        )
        call("cudaDeviceSynchronize")


def virtual_memory():
    out, (address, handle), plain = byref(c_uint64()), mapped_chunk(), made("cudaMalloc", CHUNK)
    here = (c_int * 2)(1, 0)
    yield "new memory", read(address)
    yield "reserve an odd size", call("cuMemAddressReserve", out, CHUNK + 4096, 0, 0, 0)
    yield "reserve with an odd alignment", call("cuMemAddressReserve", out, CHUNK, 3 * CHUNK, 0, 0)
    yield "reserve all address space", call("cuMemAddressReserve", out, 1 << 60, 0, 0, 0)
    yield "access of a plain allocation", call("cuMemGetAccess", out, here, plain)
    yield "retain a plain allocation", call("cuMemRetainAllocationHandle", out, plain)
    yield "classic handle of a mapping", call("cudaIpcGetMemHandle", byref(Handle()), address)
    yield "free inside an allocation", call("cudaFree", plain + 512)
    yield "retain gives the same handle", made("cuMemRetainAllocationHandle", address + 8) == handle
    yield "unmap twice", [call("cuMemUnmap", address, CHUNK) for _ in range(2)]
    yield "access of a hole", call("cuMemGetAccess", out, here, address)
    yield "retain a hole", call("cuMemRetainAllocationHandle", out, address)
    yield (
        "map, and read before access is set",
        [call("cuMemMap", address, CHUNK, 0, handle, 0), read(address)],
    )
    yield "fill before access is set", call("cuMemsetD32_v2", address, 0, 8)


def importer(connection):
    """Makes the calls that it is sent. A call that makes something is answered with that too."""
    call("cudaSetDevice", 0)
    while request := connection.recv():
        name, *arguments = request
        if name.startswith("cudaIpcOpen"):
            result = c_uint64()
            connection.send(
                (call(name, byref(result), Handle.from_buffer_copy(arguments[0]), 1), result.value)
            )
        else:
            connection.send(read(*arguments) if name == "read" else call(name, *arguments))


def sharing():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=importer, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def ask(*request):
        ours.send(request)
        return ours.recv()

    def handle_of(address):
        return bytes(made("cudaIpcGetMemHandle", address, kind=Handle))

    out, device = byref(c_uint64()), made("cudaMalloc", 4 * CHUNK)
    call("cudaMemset", device, 7, 8), call("cudaDeviceSynchronize")
    handle = handle_of(device)
    yield "one allocation has one handle", handle_of(device) == handle
    yield "an inner address has the same handle", handle_of(device + CHUNK) == handle
    yield "open one's own handle", call("cudaIpcOpenMemHandle", out, Handle.from_buffer_copy(handle), 1)
    (first, address), (second, again) = (
        ask("cudaIpcOpenMemHandle", handle),
        ask("cudaIpcOpenMemHandle", handle),
    )
    yield "open twice: statuses, same address", [first, second, address == again]
    yield "read an import", ask("read", address)
    yield "close once of twice, and read", [ask("cudaIpcCloseMemHandle", address), ask("read", address)]
    yield "free under an import, and read there", [call("cudaFree", device), ask("read", address)]
    yield "close twice more", [ask("cudaIpcCloseMemHandle", address) for _ in range(2)]
    yield "open a freed allocation", ask("cudaIpcOpenMemHandle", handle)[0]
    yield "open a handle of zeros", ask("cudaIpcOpenMemHandle", bytes(64))[0]

    yield "a shared event with timing", call("cudaEventCreateWithFlags", out, 4)
    yield "the handle of a private event", call("cudaIpcGetEventHandle", byref(Handle()), event())
    handle = made("cudaIpcGetEventHandle", shared := event(SHARED_EVENT), kind=Handle)
    yield "open one's own event", call("cudaIpcOpenEventHandle", out, handle)
    status, opened = ask("cudaIpcOpenEventHandle", bytes(handle))
    yield "open an event, and query it", [status, ask("cudaEventQuery", opened)]
    call("cudaEventRecord", shared, this := busy(cycles=400_000_000))
    yield "query an opened event that was recorded later", ask("cudaEventQuery", opened)
    yield (
        "wait for it",
        [
            ask("cudaStreamWaitEvent", 0, opened, 0),
            ask("cudaStreamQuery", 0),
            ask("cudaStreamSynchronize", 0),
        ],
    )
    yield "the owner's stream after that", call("cudaStreamQuery", this)
    ours.send(None)
    process.join()


def main():
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    parts = [globals()[name] for name in sys.argv[1:]] or [virtual_memory, waiting, captures, sharing]
    lines = [f"{json.dumps(question)}: {json.dumps(answer)}" for part in parts for question, answer in part()]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
