"""Tells whether two observations hold the same data. Standard library only: scripts embed it."""

import zlib


def fingerprint(value: object) -> int:
    """Returns a checksum that is the same for a tensor and for the NumPy array with its values."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif isinstance(value, dict):
        value = [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        value = [fingerprint(item) for item in value]
    return zlib.crc32(ascii(value if isinstance(value, list) else str(value)).encode())
