"""How a comparison of two builds opens: with the known defects that are new, are fixed, or remain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from gpucts.fleet import defects, summary
from gpucts.fleet.changes import BUILD_KEYS, Change, Kind, release_numbers
from gpucts.fleet.defects import Release, Standing, Status
from gpucts.fleet.summary import Section
from gpucts.known import advice as advise
from gpucts.record import Advice, RunRecord
from gpucts.util.grouping import group
from gpucts.util.text import counted, shortened

_SHOWN_DEFECTS = 20
_SHOWN_IN_BRIEF = 5
_NAMED_NEEDS = 3
_NAMED_KEYS = {"torch": "torch", "driver": "driver", "runtime": "runtime", "card": "GPU"}
_ABOUT_DEFECTS = (Kind.ARRIVED, Kind.CAME_BACK, Kind.FIXED, Kind.ABSENT, Kind.NEWLY_KNOWN)


class Fate(Enum):
    """What the new build does to a known defect. Where devices differ, the first of these counts."""

    NEW = "New"
    SUSPECTED = "Expected to be new, but not tried"
    FAILS = "Reproducer fails"
    FOUND = "Present, and not tried on the old build"
    REMAINS = "Remaining"
    FIXED = "Fixed"
    GONE = "Not affected, unlike the old build"
    NOT_TRIED = "Not tried"
    NEITHER = "Not in the new build, nor seen in the old"


_ORDER_SHOWN = (
    *(Fate.NEW, Fate.SUSPECTED, Fate.FAILS, Fate.FOUND),
    *(Fate.FIXED, Fate.GONE, Fate.REMAINS, Fate.NOT_TRIED),
)
_DOUBTS = {Fate.SUSPECTED: "expected to be new, but not tried", Fate.FOUND: "not tried on the old build"}
_ALWAYS_COUNTED = (Fate.NEW, Fate.FIXED, Fate.REMAINS)


@dataclass(frozen=True, slots=True)
class _OnDevice:
    fate: Fate
    old: Standing
    new: Standing

    @property
    def goes_without_saying(self) -> bool:
        """Whether the title of the defect's section says it all."""
        if self.fate is Fate.NOT_TRIED:
            return str(self.old) == str(self.new)
        return self.fate in (Fate.FIXED, Fate.REMAINS) and self.old.status is Status.REPRODUCES

    def __str__(self) -> str:
        return f"old: {self.old}, new: {self.new}"


@dataclass
class _Defect:
    advice: Advice
    devices: dict[str, _OnDevice] = field(default_factory=dict)

    @property
    def worst(self) -> _OnDevice:
        return min(self.devices.values(), key=lambda each: list(Fate).index(each.fate))


def _fate(old: Standing, new: Standing, is_downgrade: bool) -> Fate:
    if new.status is Status.FAILS:
        return Fate.FAILS
    if new.status is Status.REPRODUCES:
        return Fate.REMAINS if old.is_present else Fate.NEW if old.is_absent else Fate.FOUND
    if new.status is Status.NOT_TRIED:
        is_newly_listed = new.release is Release.LISTED and old.release in (Release.BEFORE, Release.AFTER)
        if is_newly_listed and old.is_absent:
            return Fate.SUSPECTED
        return Fate.NEITHER if new.is_absent and old.is_absent else Fate.NOT_TRIED
    if not old.is_present:
        return Fate.NEITHER
    return Fate.GONE if new.release is Release.BEFORE or is_downgrade else Fate.FIXED


def are_two_builds(old: RunRecord, new: RunRecord) -> bool:
    """Returns whether the runs tested different software or GPUs. A JUnit file alone does not say."""
    if not (old.environment and new.environment):
        return False
    keys = (*BUILD_KEYS, "interpreter")
    return old.label != new.label or any(old.environment.get(key) != new.environment.get(key) for key in keys)


class Upgrade:
    """Collects the known defects of two builds, one device at a time."""

    def __init__(self) -> None:
        self._defects: dict[str, _Defect] = {}
        self._builds: dict[str, str] = {}
        """For each device, what differs between its builds."""

    @property
    def advice(self) -> list[Advice]:
        return [defect.advice for defect in self._defects.values()]

    def add(self, device: str, old: RunRecord, new: RunRecord) -> None:
        self._builds[device] = _difference(old, new)
        is_downgrade = release_numbers(old) > release_numbers(new)
        old_cases, new_cases = ({case.id: case for case in record.cases} for record in (old, new))
        for case_id, advice in (defects.shipped_for(new) | defects.in_records(old, new)).items():
            before = defects.standing(advice, old_cases.get(case_id), old)
            now = defects.standing(advice, new_cases.get(case_id), new)
            if before.status is Status.FIXED and now.is_present and before.release is not Release.AFTER:
                before = replace(before, status=Status.FIXED if is_downgrade else Status.NOT_AFFECTED)
            defect = self._defects.setdefault(case_id, _Defect(advice))
            defect.devices[device] = _OnDevice(_fate(before, now, is_downgrade), before, now)

    def _fate_in(self, change: Change) -> Fate | None:
        """Returns the fate of the known defect that a change is about, if it is about one."""
        defect = self._defects.get(change.item) if change.kind in _ABOUT_DEFECTS else None
        return defect.devices[change.device].fate if defect and change.device in defect.devices else None

    def details(self, changes: Sequence[Change], uses: Sequence[str] = ()) -> list[Change]:
        """Returns the changes to list after the opening: not the fixes again, nor what `uses` leaves out."""
        kept = []
        for change in changes:
            fate = self._fate_in(change)
            is_left_out = fate and not advise.concerns(self._defects[change.item].advice, uses)
            if fate is Fate.FAILS or not (fate is Fate.FIXED or is_left_out):
                kept.append(change)
        return kept

    def opening(
        self,
        changes: Sequence[Change],
        caveats: Sequence[str],
        uses: Sequence[str] = (),
        complete: bool = False,
    ) -> list[Section]:
        """Returns the answer with the counts, and then a section for each fate."""
        if not self._builds:
            return []
        others = [change for change in changes if self._fate_in(change) is not Fate.NEW]
        return _Opening([*self._defects.values()], self._builds, uses, complete).sections(others, caveats)


def _difference(old: RunRecord, new: RunRecord) -> str:
    if not (old.environment and new.environment):
        return "builds that the reports do not name"
    pairs = {name: (old.environment.get(key), new.environment.get(key)) for key, name in _NAMED_KEYS.items()}
    changed = [f"{name} {was or '?'} → {now or '?'}" for name, (was, now) in pairs.items() if was != now]
    return ", ".join(changed) or f"torch {pairs['torch'][1] or '?'} on both sides"


def _worst_impact(ranked: Sequence[Advice]) -> str:
    return f"(worst: {advise.impact_name(advise.impact_of(ranked[0]))})"


def _one_line(text: str) -> str:
    return " ".join(text.split())


class _Opening:
    def __init__(
        self, found: Sequence[_Defect], builds: dict[str, str], uses: Sequence[str], complete: bool
    ) -> None:
        self._builds, self._uses, self._complete = builds, uses, complete
        self._all_new = sum(defect.worst.fate is Fate.NEW for defect in found)
        self._tried_any = any(not each.new.why_not_tried for d in found for each in d.devices.values())
        kept = [defect for defect in found if advise.concerns(defect.advice, uses)]
        kept.sort(key=lambda defect: (not self._can_hit(defect), advise.rank(defect.advice, uses)))
        self._by_fate = group((defect.worst.fate, defect) for defect in kept)

    def _can_hit(self, defect: _Defect) -> bool:
        return not (self._uses and advise.also_needs(defect.advice, self._uses))

    def _hitting(self, fate: Fate) -> list[Advice]:
        return [defect.advice for defect in self._by_fate.get(fate, []) if self._can_hit(defect)]

    def sections(self, others: Sequence[Change], caveats: Sequence[str]) -> list[Section]:
        """`others` are the changes apart from the new known defects."""
        regressions = [change for change in others if change.kind.counts_as in ("regression", "run error")]
        losses = [change for change in others if change.kind.counts_as in ("device", "case")]
        lost, limits = summary.verdict(losses), [*caveats]
        if still := sum(change.kind is Kind.STILL_FAILING for change in others):
            limits.insert(0, f"{still:,} still failing")
        objections = self._objections(regressions)
        lines = [*self._subject(), *self._counts()]
        if left_out := self._all_new - len(self._by_fate.get(Fate.NEW, [])):
            lines.append(f"--uses leaves out {counted(left_out, 'new known defect')}")
        if self._all_new > len(self._hitting(Fate.NEW)):
            lines.append("The exit status counts every new known defect, whatever --uses says")
        if limits:
            lines.append(f"Caveats: {'; '.join(limits)}")
        answer = "; ".join(filter(None, [self._answer(objections), lost]))
        found = [Section(answer, bool(objections or lost), ["\n".join(lines)])]
        for fate in filter(self._by_fate.get, (*_ORDER_SHOWN, *([Fate.NEITHER] if self._complete else []))):
            listed = self._by_fate[fate]
            lines = self._by_reason(listed) if fate is Fate.NOT_TRIED else self._list(fate, listed)
            title = f"Known defects, {fate.value.lower()}: {len(listed):,}"
            if self._uses:
                title += f", of which {len(self._hitting(fate)):,} can hit this program"
            found.append(Section(title, fate in (Fate.NEW, Fate.FAILS), ["\n".join(lines)]))
        return found

    def _objections(self, regressions: Sequence[Change]) -> list[str]:
        objections = []
        if new := self._hitting(Fate.NEW):
            objections.append(f"{counted(len(new), 'new known defect')} {_worst_impact(new)}")
        if red := summary.verdict(regressions):
            objections.append(f"{red} apart from known defects")
        return objections

    def _answer(self, objections: Sequence[str]) -> str:
        """Returns the headline. It holds no text from the reports, since Markdown shows it as a heading."""
        whom = " for this program" if self._uses else ""
        if objections:
            return f"The new build is NOT SAFE{whom} as it is: {'; '.join(objections)}"
        if not self._tried_any:
            return "CANNOT TELL whether the new build is safe: no known defect was tried on it"
        doubts = [
            f"{counted(len(hitting), 'known defect')} {doubt} {_worst_impact(hitting)}"
            for fate, doubt in _DOUBTS.items()
            if (hitting := self._hitting(fate))
        ]
        if doubts:
            return f"CANNOT TELL whether the new build is worse{whom}: {'; '.join(doubts)}"
        answer = f"The new build is NO WORSE{whom} in what was checked"
        if near := self._by_fate.get(Fate.NEW):
            answer += f", unless it also uses {self._least_needed(near)}"
        if untried := self._hitting(Fate.NOT_TRIED):
            answer += f"; {counted(len(untried), 'known defect')} not tried"
        return answer

    def _least_needed(self, near: Sequence[_Defect]) -> str:
        """Names the least that the program must use as well to meet one of these defects."""
        needs = {frozenset(advise.also_needs(defect.advice, self._uses)) for defect in near}
        least = sorted(sorted(need) for need in needs if not any(other < need for other in needs))
        words = {word for need in least for choice in need for word in choice.split(" or ")}
        if len(least) > _NAMED_NEEDS or not words <= advise.USES.keys():
            return "what the new known defects below need"
        return ", or ".join(" + ".join(need) for need in least)

    def _subject(self) -> Iterator[str]:
        builds = group((difference, device) for device, difference in self._builds.items())
        rows = [f"{self._cut(build)}, on {self._devices(devices)}" for build, devices in builds.items()]
        yield from summary.first(rows, _SHOWN_IN_BRIEF, self._complete)
        if self._uses:
            yield f"Known defects that can hit a program that uses {', '.join(self._uses)}:"

    def _counts(self) -> Iterator[str]:
        for fate in _ORDER_SHOWN:
            if fate in _ALWAYS_COUNTED or fate in self._by_fate:
                hitting = self._hitting(fate)
                line = f"{fate.value}: {len(hitting):,}"
                if hitting:
                    line += f" ({advise.counts_in_words(hitting)})"
                if near := len(self._by_fate.get(fate, [])) - len(hitting):
                    line += f"; {near:,} more if it also uses something else"
                yield line

    def _list(self, fate: Fate, listed: Sequence[_Defect]) -> list[str]:
        """Describes the defects that can hit the program, and then a few of those that need more."""
        if fate in (Fate.NEW, Fate.SUSPECTED):
            return [self._describe(defect, with_workaround=True) for defect in listed]
        may_need_workaround = fate in (Fate.FOUND, Fate.REMAINS) and bool(self._uses or self._complete)
        hitting = len(self._hitting(fate))
        limit = min(hitting + _SHOWN_IN_BRIEF, _SHOWN_DEFECTS)
        shown = listed if self._complete else listed[:limit]
        lines = [self._describe(defect, may_need_workaround) for defect in shown]
        if rest := [defect.advice for defect in listed[len(shown) :]]:
            lines.append(f"and {len(rest):,} more ({advise.counts_in_words(rest)}); --all lists them")
        return lines

    def _describe(self, defect: _Defect, with_workaround: bool) -> str:
        lines = [self._heading(defect), f"  {self._cut(defect.advice.summary)}"]
        if defect.worst.fate is Fate.SUSPECTED:
            lines.append(f"  Not tried: {self._cut(defect.worst.new.why_not_tried)}")
        if with_workaround and defect.advice.workaround:
            lines.append(f"  Workaround: {self._cut(defect.advice.workaround)}")
        return "\n".join(lines)

    def _heading(self, defect: _Defect) -> str:
        advice = defect.advice
        notes = [advise.impact_name(advise.impact_of(advice))]
        if needs := advise.also_needs(advice, self._uses):
            notes.append(f"{'also needs' if self._uses else 'needs'} {' + '.join(needs)}")
        alike = group((str(each), device) for device, each in defect.devices.items())
        if len(alike) > 1 or len(defect.devices) < len(self._builds):
            notes += [f"{words} on {self._devices(devices)}" for words, devices in alike.items()]
        elif not defect.worst.goes_without_saying:
            notes.append(str(defect.worst))
        return _one_line(f"{advice.case_id}: {'; '.join(notes)}")

    def _by_reason(self, listed: Sequence[_Defect]) -> list[str]:
        """Lists untried defects by the reason, since one reason often holds for a whole subsystem."""
        blocks = []
        for reason, alike in group((defect.worst.new.why_not_tried, defect) for defect in listed).items():
            rows = summary.first([*map(self._heading, alike)], _SHOWN_IN_BRIEF, self._complete)
            blocks.append("\n  ".join([self._cut(reason), *rows]))
        return summary.first(blocks, _SHOWN_DEFECTS, self._complete)

    def _cut(self, text: str) -> str:
        return _one_line(text) if self._complete else shortened(_one_line(text), 1)

    def _devices(self, names: Sequence[str]) -> str:
        return ", ".join(names) if self._complete else defects.some_devices(names)
