"""The known defects of several devices: their ranking, and their state on each device."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpucts.fleet import defects
from gpucts.fleet.defects import Standing, Status
from gpucts.fleet.sources import Report
from gpucts.known import advice as advise
from gpucts.record import Advice, CaseResult
from gpucts.util.grouping import group


@dataclass(frozen=True, slots=True)
class Sighting:
    """One known defect on one device."""

    report: Report
    case: CaseResult | None
    standing: Standing

    @property
    def device(self) -> str:
        return self.report.record.name

    @property
    def replay(self) -> str | None:
        return self.report.replay(self.case) if self.case else None


@dataclass(frozen=True)
class ListedDefect:
    advice: Advice
    sightings: dict[Status, list[Sighting]]

    @property
    def status(self) -> Status:
        """The most worrying of its devices'."""
        return next(filter(self.sightings.__contains__, Status))

    @property
    def reproductions(self) -> list[Sighting]:
        return self.sightings.get(Status.REPRODUCES, [])

    @property
    def cases_that_reproduced(self) -> list[CaseResult]:
        return [each.case for each in self.reproductions if each.case]

    def devices(self) -> Iterator[tuple[Status, str, list[str]]]:
        """Yields each status, in words too, with the devices that have it."""
        for status in filter(self.sightings.__contains__, Status):
            for words, names in group((str(s.standing), s.device) for s in self.sightings[status]).items():
                yield status, words, names

    def reasons_not_tried(self) -> dict[str, list[str]]:
        """Returns the devices by the reason."""
        return group((s.standing.why_not_tried, s.device) for s in self.sightings.get(Status.NOT_TRIED, []))


class DefectList:
    def __init__(self, reports: Iterable[Report]) -> None:
        self.defects = sorted(_collected([*reports]), key=lambda defect: advise.rank(defect.advice))
        """Worst first. It is empty if no run had a case for any known defect."""
        self.reproduced = [defect.advice for defect in self.defects if defect.reproductions]
        self.statuses = Counter(defect.status for defect in self.defects)
        advice = [defect.advice for defect in self.defects]
        self.impacts = [*advise.count_by_impact(advice)]
        words = {word for each in advice for word in each.uses}
        self.uses = {word: advise.USES.get(word, "") for word in (*advise.USES, *sorted(words))}
        """Each word with its meaning, including a site's own words."""
        met = sorted(advice, key=lambda each: advise.rank(each, each.uses))
        self.place_if_met = {each.case_id: place for place, each in enumerate(met)}
        """The ranking for a program that uses all that a defect needs, so that the page's script has none."""

    def by_impact(self) -> dict[str, str]:
        """Counts the defects that reproduced, in the words of a run's last lines."""
        impacts = group((advise.impact_of(each), each) for each in self.reproduced)
        return {impact: advise.counts_in_words(alike) for impact, alike in impacts.items()}


def _collected(reports: Sequence[Report]) -> Iterator[ListedDefect]:
    stated = [defects.in_records(report.record) for report in reports]
    if not any(stated):
        return
    texts, sightings = dict[str, Advice](), dict[str, list[Sighting]]()
    for report, own in zip(reports, stated, strict=True):
        cases = {case.id: case for case in report.record.cases}
        unselected = defects.shipped_for(report.record)
        texts = unselected | texts | own
        for case_id, advice in (unselected | own).items():
            case = cases.get(case_id)
            found = Sighting(report, case, defects.standing(advice, case, report.record))
            sightings.setdefault(case_id, []).append(found)
    for case_id, alike in sightings.items():
        yield ListedDefect(texts[case_id], group((each.standing.status, each) for each in alike))
