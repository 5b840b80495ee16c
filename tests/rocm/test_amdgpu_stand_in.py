"""The stand-in must be right itself, or its faults would be taken for the runtime's."""

import os
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import ctypes, mmap, os, subprocess, sys
from gpucts_cases.driver import *
def card(index):
    driver = Driver("rocm", "libamdhip64.so", index)
    driver.write(driver.malloc(4), b"warm")
    return driver
second, hip = card(1), card(0)
SIZE, free_at_first = 4 << 20, hip.memory_info()[0]
def used():
    hip.make_current()
    return (free_at_first - hip.memory_info()[0]) / SIZE
def mapped(handle):
    address = hip.reserve(SIZE)
    hip.map(address, SIZE, handle)
    hip.set_access(address, SIZE, READ_WRITE)
    return address
"""


@pytest.fixture
def on_hip(build):
    """Each script has cards of its own."""

    def run(script, release="7.2"):
        command = [Path(__file__).with_name("run"), build / release / "env/bin/python", "-uc"]
        environment = {name: value for name, value in os.environ.items() if name != "GPUCTS_STAND_IN_FILE"}
        source = PRELUDE + textwrap.dedent(script)
        return subprocess.run(
            [*command, source], env=environment, capture_output=True, text=True, timeout=120
        )

    return run


def test_memory_lives_until_its_handle_mapping_and_fd_are_gone(on_hip):
    script = """
        handle = hip.create(SIZE, shareable=True)
        address, fd = mapped(handle), hip.export_fd(handle)
        for step in (lambda: hip.release(handle), lambda: hip.unmap(address, SIZE), lambda: os.close(fd)):
            step()
            print(used())
    """
    result = on_hip(script, "6.4")
    assert result.stdout.split() == ["1.0", "1.0", "0.0"], result.stderr


def test_the_hosts_view_keeps_memory_alive_until_its_last_page_is_gone(on_hip):
    result = on_hip("""
        libc, address = ctypes.CDLL(None), hip.malloc(SIZE)
        libc.mmap.restype = ctypes.c_uint64
        dmabuf, handle = ctypes.c_int(), ctypes.c_uint64()
        hsa = ctypes.CDLL("libhsa-runtime64.so.1")
        hsa.hsa_amd_portable_export_dmabuf(ctypes.c_void_p(address), SIZE, byref(dmabuf), byref(handle))
        render = libc.open(b"/dev/dri/renderD128", os.O_RDWR)
        drm = ctypes.CDLL("libdrm.so.2")
        assert drm.drmPrimeFDToHandle(render, dmabuf, byref(handle)) == 0
        AMDGPU_GEM_MMAP, offset = 1, ctypes.c_uint64(handle.value)
        assert drm.drmCommandWriteRead(render, AMDGPU_GEM_MMAP, byref(offset), 8) == 0
        view = libc.mmap(None, SIZE, 0, mmap.MAP_SHARED, render, offset)
        drm.drmCloseBufferHandle(render, handle), os.close(dmabuf.value), hip.free(address)
        for start, size in (4096, 4096), (0, 4096), (8192, SIZE - 8192):
            print(used())
            libc.munmap(ctypes.c_void_p(view + start), size)
        print(used())
    """)
    assert result.stdout.split() == ["1.0", "1.0", "1.0", "0.0"], result.stderr


def test_a_killed_process_gives_its_memory_back(on_hip):
    result = on_hip("""
        program = "from gpucts_cases.driver import *; " \\
            "print(Driver('rocm', 'libamdhip64.so').malloc(400 << 20), flush=True); input()"
        other = subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1)
        other.stdout.readline()
        print(used() >= 100)
        other.kill(), other.wait()
        print(used())
    """)
    assert result.stdout.split() == ["True", "0.0"], result.stderr


@pytest.mark.parametrize("release", ["7.2", "6.4"])
def test_an_import_is_the_same_memory_and_a_new_handle_is_not(on_hip, release):
    script = """
        handle = hip.create(SIZE, shareable=True)
        imported = hip.import_fd(hip.export_fd(handle), by_pointer=hip.version() < (7, 1))
        hip.write(mapped(handle) + SIZE - 4, b"same")
        print(*(hip.read(mapped(h) + SIZE - 4, 4) == b"same" for h in (imported, hip.create(SIZE))))
    """
    result = on_hip(script, release)
    assert result.stdout.split() == ["True", "False"], result.stderr


@pytest.mark.parametrize("release", ["7.2", "6.4"])
def test_copies_and_fills_of_any_size_and_alignment_move_just_their_bytes(on_hip, release):
    script = """
        address, expected = hip.malloc(SIZE), bytearray(SIZE)
        hip.fill(address, 0, SIZE // 4)
        for start, size in (1, 3 << 20), (2 << 20, 70001), (16, 4099), (5, 1), (3, 17):
            expected[start : start + size] = data = os.urandom(size)
            hip.write(address + start, data)
            assert hip.read(address + start, size) == data
        hip.fill(address + 4100, 0x01020304, 100003)
        expected[4100 : 4100 + 4 * 100003] = bytes([4, 3, 2, 1]) * 100003
        print(hip.read(address, SIZE) == expected)
    """
    result = on_hip(script, release)
    assert result.stdout.split() == ["True"], result.stderr


def test_each_card_has_its_own_memory_and_page_table(on_hip):
    """On 6.4, because 7.2 grants a peer the access that it lacks."""
    script = """
        second.create(SIZE)
        print(used())
        granted, withheld = mapped(hip.create(SIZE)), mapped(hip.create(SIZE))
        hip.set_access(granted, SIZE, READ_WRITE, device=1)
        second.make_current()
        library, stream = ctypes.CDLL("libamdhip64.so"), c_void_p()
        library.hipStreamCreate(byref(stream))
        for address in granted, withheld:
            library.hipMemsetD32Async(c_void_p(address), 7, 4, stream), library.hipStreamSynchronize(stream)
            print(hip.read(address, 1)[0])
    """
    result = on_hip(script, "6.4")
    assert result.stdout.split() == ["0.0", "7"], result.stderr
    assert "Memory access fault by GPU node-2" in result.stderr


def test_a_kernel_is_never_dropped_in_silence(on_hip):
    result = on_hip("""
        from gpucts.host import Host
        from gpucts_cases.toolchain.worker.launch import evaluate
        call = {"kernel": "static_table", "dtype": "float32", "x": [1], "y": [0]}
        evaluate(call, Host("rocm", 0, os.environ["GPUCTS_ROCM_BUILD"] + "/7.2/libamdhip64.so"))
    """)
    assert result.returncode == 128 + signal.SIGABRT
    assert "the kernel evaluate_float32.kd is not implemented" in result.stderr
