"""Device selection, on made-up inventories and a made-up /sys."""

from functools import partial

import pytest

from gpucts.devices import Device
from gpucts.engine import machine
from gpucts.engine.health import Health, Unusable
from gpucts.engine.inventory import Inventory, Request
from gpucts.errors import BadInput

CPU = Device("cpu")
TWO_CARDS = Inventory(CPU, [Device("rocm", 0), Device("rocm", 1)], "rocm", "torch 2.11")
CPU_BUILD = Inventory(CPU, [], "cpu", "torch 2.13")
NO_CARDS = Inventory(CPU, [], "cuda", "torch 2.11")


@pytest.fixture
def select(monkeypatch):
    def select(inventory, *requests, shown=(), driver=False):
        monkeypatch.setattr(machine, "shown_backends", lambda: list(shown))
        monkeypatch.setattr(machine, "has_driver", lambda backend: driver)
        return [device.slug for device in inventory.select([Request.parse(text) for text in requests])]

    return select


def test_requests_select_each_device_once(select):
    assert select(TWO_CARDS, "auto") == ["rocm-0", "rocm-1"]
    assert select(TWO_CARDS, " ROCm:1", "cpu", "rocm") == ["rocm-1", "cpu", "rocm-0"]
    assert select(CPU_BUILD, "auto") == ["cpu"]


@pytest.mark.parametrize(
    ("inventory", "text", "host", "cause"),
    [
        (TWO_CARDS, "cuda", {}, "ROCM build"),
        (TWO_CARDS, "rocm:2", {}, "no such GPU; found rocm:0, rocm:1"),
        (CPU_BUILD, "cuda", {"shown": ["cuda"], "driver": True}, "CPU build"),
        (CPU_BUILD, "auto", {"shown": ["cuda"], "driver": True}, "GPU cannot be used.*CPU build"),
        (NO_CARDS, "cuda", {}, "no cuda GPU"),
        (NO_CARDS, "auto", {"shown": ["cuda"]}, "no driver is loaded"),
    ],
)
def test_a_missing_device_is_refused_with_the_reason(select, inventory, text, host, cause):
    with pytest.raises(BadInput, match=cause):
        select(inventory, text, **host)


@pytest.mark.parametrize(
    ("vendor", "kind", "shown"),
    [("0x10de", "0x030200", ["cuda"]), ("0x1002", "0x120000", ["rocm"]), ("0x10de", "0x040300", [])],
)
def test_a_card_without_a_driver_shows_on_the_bus(tmp_path, vendor, kind, shown):
    slot = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    slot.mkdir(parents=True)
    (slot / "vendor").write_text(f"{vendor}\n")
    (slot / "class").write_text(f"{kind}\n")
    assert machine.shown_backends(tmp_path) == shown


@pytest.mark.parametrize(("targets", "shown"), [([0, 110003], []), ([0, 90012, 90010], ["rocm"]), ([], [])])
def test_integrated_graphics_are_no_unusable_card(tmp_path, targets, shown):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kfd").touch()
    for number, target in enumerate(targets):
        (node := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}").mkdir(parents=True)
        (node / "properties").write_text(f"simd_count 8\ngfx_target_version {target}\n")
    assert machine.shown_backends(tmp_path) == shown


@pytest.mark.parametrize(
    ("architecture", "text"), [("gfx1103", "auto"), ("gfx1103", "rocm"), ("gfx90a", "auto")]
)
def test_auto_passes_over_integrated_graphics_that_torch_cannot_use(monkeypatch, architecture, text):
    def unfit(health):
        raise Unusable("no kernels")

    monkeypatch.setattr(Health, "admitted", unfit)
    card = Device("rocm", library="hip", environment={"architecture": architecture})
    admit = partial(Inventory(CPU, [card], "rocm", "torch").admit, [Request.parse(text)], None, 1)
    if (architecture, text) == ("gfx1103", "auto"):
        assert admit() == ([CPU], {})
    else:
        with pytest.raises(BadInput, match="no kernels"):
            admit()


@pytest.mark.parametrize(
    ("library", "shown"),
    [
        ("usr/lib/wsl/lib/libcuda.so.1", ["cuda"]),
        ("opt/rocm/lib/libhsa-runtime64.so.1", ["rocm"]),
        ("usr/lib/wsl/lib/libdxcore.so", []),
    ],
)
def test_wsl2_shows_the_gpu_whose_library_it_has(tmp_path, library, shown):
    for name in library, "dev/dxg":
        assert machine.shown_backends(tmp_path) == []
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert machine.shown_backends(tmp_path) == shown
