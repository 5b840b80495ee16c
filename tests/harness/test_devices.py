"""Device selection, on made-up inventories and a made-up /sys."""

import pytest

from gpucts import machine
from gpucts.devices import Device, Inventory, Request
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
        (TWO_CARDS, "rocm:2", {}, "no such card; found rocm:0, rocm:1"),
        (CPU_BUILD, "cuda", {"shown": ["cuda"], "driver": True}, "CPU build"),
        (CPU_BUILD, "auto", {"shown": ["cuda"], "driver": True}, "GPU cannot be used.*CPU build"),
        (NO_CARDS, "cuda", {}, "no cuda card"),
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
