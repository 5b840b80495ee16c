"""Each case's outcome and totals in each run, packed so that the page can hold a month of a fleet."""

import base64
import zlib

import msgspec

from gpucts.fleet.sources import diagnosis
from gpucts.record import RunRecord
from gpucts.util.text import printable, shortened

_DIAGNOSIS_LINES = 30


class History:
    def __init__(self) -> None:
        self.words: dict[str, int] = {}
        """Ids, outcomes and units are stored as their numbers here."""

    def packed(self, record: RunRecord) -> str:
        """Returns the record's results as JSON columns, compressed and in base64. cases.js unpacks them."""
        cases, words = record.cases, self.words
        most = [max(case.judged, key=case.judged.__getitem__, default="") for case in cases]
        columns = (
            [words.setdefault(case.id, len(words)) for case in cases],
            [words.setdefault(case.outcome.value, len(words)) for case in cases],
            [case.examples for case in cases],
            [case.judged.get(unit, 0) for case, unit in zip(cases, most, strict=True)],
            [words.setdefault(unit, len(words)) for unit in most],
            [case.worst and round(min(100 * case.worst.share, 1e12)) for case in cases],
            [printable(shortened(diagnosis(c), _DIAGNOSIS_LINES)) if c.outcome.red else "" for c in cases],
        )
        return base64.b64encode(zlib.compress(msgspec.json.encode(columns))).decode()
