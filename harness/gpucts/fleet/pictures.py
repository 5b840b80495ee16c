"""Draws an error map as a PNG with one pixel a cell."""

import base64
import bisect
import colorsys
import re
import struct
import zlib
from dataclasses import dataclass

from gpucts.record import Axis, ErrorMap

UNREACHED = "#ffffff"
FAILED = "#e00000"
# Greys, so that all colour on a map means a defect.
LEVELS = {
    "#e6e9ed": "up to 3% of the tolerance",
    "#cbd1d9": "up to 10%",
    "#a6afbc": "up to 30%",
    "#747f90": "up to 100%",
}
_LEVEL_ENDS = (0.03, 0.1, 0.3)
_DEFECT_COLOURS = (
    "#f5a300",
    "#1f6fe5",
    "#12a150",
    "#a23bd6",
    "#00c2d1",
    "#ff7ac2",
    "#8a5a19",
    "#b5d400",
    "#1b2a80",
)
_TICKS = 7


@dataclass(frozen=True)
class Picture:
    x: Axis
    y: Axis
    uri: str
    defects: list[str]
    failed: int


class Painter:
    """Gives each known defect one colour throughout a page."""

    def __init__(self) -> None:
        self.colours: dict[str, str] = {}

    def paint(self, error_map: ErrorMap) -> Picture:
        levels = list(LEVELS)
        cells = {cell: levels[bisect.bisect_left(_LEVEL_ENDS, e)] for cell, e in error_map.errors.items()}
        defects = sorted(set(error_map.known.values()))
        for defect in defects:
            self.colours.setdefault(defect, _nth_colour(len(self.colours)))
        cells |= {cell: self.colours[defect] for cell, defect in error_map.known.items()}
        cells |= dict.fromkeys(error_map.failed, FAILED)
        columns, rows = len(error_map.x.edges) - 1, len(error_map.y.edges) - 1
        lines = [
            bytes.fromhex("".join(cells.get(f"{column},{row}", UNREACHED)[1:] for column in range(columns)))
            for row in reversed(range(rows))
        ]
        uri = f"data:image/png;base64,{base64.b64encode(_png(lines, columns)).decode()}"
        return Picture(error_map.x, error_map.y, uri, defects, len(error_map.failed))


def ticks(axis: Axis) -> list[tuple[float, str]]:
    """Evenly spread inner edges, each with its place from 0 to 1. The cells are drawn equally wide."""
    cells = len(axis.edges) - 1
    numbers = sorted({round(cells * (tick + 0.5) / _TICKS) for tick in range(_TICKS)})
    return [(number / cells, _brief(axis.edges[number])) for number in numbers]


def _brief(edge: float) -> str:
    return re.sub(
        r"e\+?(-?)0?", r"e\1", f"{edge:.3g}" if 0.01 <= abs(edge) < 1000 or not edge else f"{edge:.0e}"
    )


def _nth_colour(number: int) -> str:
    if number < len(_DEFECT_COLOURS):
        return _DEFECT_COLOURS[number]
    hue = 0.1 + 0.8 * (number * 0.618034 % 1)  # golden steps that keep clear of red
    return (
        "#"
        + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, 0.3 + 0.4 * (number % 2), 0.7)).hex()
    )


def _png(lines: list[bytes], width: int) -> bytes:
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, len(lines), 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + line for line in lines)),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
