"""Checks that are not yet known to raise no false alarm on hardware. See docs/hardware.md."""

import os

from gpucts.devices import Device

_REASON = "provisional, so on a real card it runs only with GPUCTS_PROVISIONAL=1"


def held_back(device: Device, *features: str) -> dict[str, str]:
    """For a survey's `cannot`."""
    runs = device.backend == "cpu" or device.stand_in or os.environ.get("GPUCTS_PROVISIONAL") == "1"
    return {} if runs else dict.fromkeys(features, _REASON)
