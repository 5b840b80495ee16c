"""Draws an error map as a PNG with one pixel a cell."""

import base64
import bisect
import colorsys
import math
import re
import struct
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gpucts.known import entries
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
    "f5a300 1f6fe5 12a150 a23bd6 00c2d1 ff7ac2 8a5a19 b5d400 1b2a80 ffd84d 0b6e6e "
    "c9a0ff 5c7a00 8fc1ff d1008f 7de3a8 c96a00 5a1f7a ffb899 3d3d14 6f5bff"
)
_TICKS = 7


@dataclass(frozen=True)
class Picture:
    x: Axis
    y: Axis
    uri: str
    defects: list[str]
    failed: int
    sizes: str
    """A second picture, whose grey levels are the errors: see `_level`."""
    worst: str
    worst_cell: str


class Painter:
    """Draws error maps. A shipped defect's colour depends on its place in its file, so all pages agree."""

    def __init__(self) -> None:
        self.colours: dict[str, str] = {}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for names in entries.own_numeric_ids() for place, name in enumerate(names)}

    def _colour(self, defect: str) -> str:
        palette = _DEFECT_COLOURS.split()
        if (
            defect in self._places
            and (colour := f"#{palette[self._places[defect] % len(palette)]}") not in self.colours.values()
        ):
            return colour
        number = zlib.crc32(ascii(defect).encode())
        hue = 0.1 + 0.8 * (number % 997) / 997  # clear of red
        rgb = colorsys.hls_to_rgb(hue, 0.3 + 0.4 * (number % 101) / 101, 0.7)
        return f"#{bytes(round(255 * part) for part in rgb).hex()}"

    def paint(self, error_map: ErrorMap) -> Picture:
        levels = list(LEVELS)
        cells = {cell: levels[bisect.bisect_left(_LEVEL_ENDS, e)] for cell, e in error_map.errors.items()}
        defects = sorted(set(error_map.known.values()))
        for defect in (defect for defect in defects if defect not in self.colours):
            self.colours[defect] = self._colour(defect)
        cells |= {cell: self.colours[defect] for cell, defect in error_map.known.items()}
        cells |= dict.fromkeys(error_map.failed, FAILED)
        sizes = {cell: "#" + f"{_level(error):02x}" * 3 for cell, error in error_map.errors.items()}
        worst = _worst_cell(error_map)
        uris = _drawn(error_map, cells), _drawn(error_map, sizes)
        return Picture(
            error_map.x,
            error_map.y,
            uris[0],
            defects,
            len(error_map.failed),
            uris[1],
            _in_words(error_map, worst),
            worst,
        )


def _worst_cell(error_map: ErrorMap) -> str:
    """Returns the cell with the largest error. `worst_cell` breaks a tie between capped errors."""
    errors = error_map.errors
    return max(errors, key=lambda cell: (errors[cell], cell == error_map.worst_cell), default="0,0")


def _level(share: float) -> int:
    """Encodes an error as a byte: up to 100 a percentage of the tolerance, then 12 levels a factor of 10."""
    return (
        round(100 * max(share, 0)) if share <= 1 else min(101 + round(12 * math.log10(min(share, 1e13))), 254)
    )


def _in_words(error_map: ErrorMap, cell: str) -> str:
    if (share := error_map.errors.get(cell)) is None:
        return "nothing was reached"
    ranges = (
        f"{axis.edges[at]:g} ≤ {axis.label} < {axis.edges[at + 1]:g}"
        for axis, at in zip((error_map.x, error_map.y), map(int, cell.split(",")), strict=True)
    )
    size = f"{share:.0%} of" if share <= 1 else f"{share:.3g}{' or more' if share >= 1e12 else ''} times"
    cause = "a failure" if cell in error_map.failed else error_map.known.get(cell)
    words = f"worst: {size} the tolerance, at {error_map.worst_at or ', '.join(ranges)}"
    return f"{words} ({cause})" if cause else words


def _drawn(error_map: ErrorMap, cells: dict[str, str]) -> str:
    columns, rows = len(error_map.x.edges) - 1, len(error_map.y.edges) - 1
    lines = [
        bytes.fromhex("".join([cells.get(cell, UNREACHED)[1:] for cell in row]))
        for row in _rows(columns, rows)
    ]
    return f"data:image/png;base64,{base64.b64encode(_png(lines, columns)).decode()}"


@lru_cache(maxsize=8)
def _rows(columns: int, rows: int) -> list[list[str]]:
    return [[f"{column},{row}" for column in range(columns)] for row in reversed(range(rows))]


def ticks(axis: Axis) -> list[tuple[float, str]]:
    """Returns the axis's tick marks: each one's position from 0 to 1, and its label."""
    cells = len(axis.edges) - 1
    numbers = sorted({round(cells * (tick + 0.5) / _TICKS) for tick in range(_TICKS)})
    return [(number / cells, _brief(axis.edges[number])) for number in numbers]


def _brief(edge: float) -> str:
    return re.sub(
        r"e\+?(-?)0?", r"e\1", f"{edge:.3g}" if 0.01 <= abs(edge) < 1000 or not edge else f"{edge:.0e}"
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
