"""Joins the parts of one device's run: its shards, or runs of different cases."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpucts.errors import BadInput
from gpucts.fleet.changes import judged_nothing
from gpucts.fleet.nights import ONE_NIGHT
from gpucts.fleet.sources import Report, Source
from gpucts.record import CaseResult, RunRecord, merge_maps
from gpucts.reports import coverage
from gpucts.reports.loading import start_time
from gpucts.util.grouping import group

_SETTINGS = ("seed", "profile", "scale")


def load(sources: Sequence[Source], lone_shard: bool = False) -> Report:
    """Loads one device's run, with errors for its gaps. `lone_shard` allows a shard without the others."""
    parts = [source.load() for source in sources]
    whole = parts[0] if len(parts) == 1 and lone_shard else join(parts)
    if not anything_ran(whole.record):  # a JUnit file does not say so itself
        whole.record.cases += coverage.gaps(whole.record)
    return whole


def anything_ran(record: RunRecord) -> bool:
    return any(case.outcome.red or not judged_nothing(case) for case in record.cases)


def missing_shards(parts: Sequence[Report]) -> str | None:
    shards = [part.record.shard for part in parts if part.record.shard]
    absent = sorted({*range(1, shards[0][1] + 1)} - {number for number, _ in shards}) if shards else []
    if not absent:
        return None
    names = ", ".join(f"{number}/{shards[0][1]}" for number in absent[:20])
    if len(absent) > 20:
        names += ", …"
    return f"{parts[0].record.name}: missing shard {names}; found only {', '.join(p.origin for p in parts)}"


def join(parts: Sequence[Report]) -> Report:
    """Joins the parts, and checks coverage again, since one part may cover what another lacks."""
    records = [part.record for part in parts]
    if len(parts) == 1 and not records[0].shard:
        return parts[0]
    cases = _cases(parts)
    ran = [part for part in parts if _started(part.record)]
    _check_shards(parts, ran)
    whole = replace(
        (ran or parts)[0].record,
        started=min(filter(None, (record.started for record in records)), default=""),
        seconds=round(sum(record.seconds for record in records), 3),
        shard=None,
        selection="",
        filtered=any(record.filtered for record in records),
        whole_subsystems=all(record.whole_subsystems or not record.filtered for record in records),
        required=list(dict.fromkeys(name for record in records for name in record.required)),
        environment=_environment([part.record for part in ran]),
        cases=cases,
        regimes={},
        maps={},
    )
    for part in parts:
        for name, new in part.record.maps.items():
            first = whole.maps.setdefault(name, new)
            if (first.x, first.y) != (new.x, new.y):
                raise BadInput(f"{part.origin}: the map {name!r} has other axes than in the other parts")
            merge_maps(whole.maps, {} if first is new else {name: new})
        for name, counts in part.record.regimes.items():
            totals = whole.regimes.setdefault(name, {})
            totals |= {regime: totals.get(regime, 0) + count for regime, count in counts.items()}
    if missing := missing_shards(parts):
        whole.cases.append(coverage.run_error("shards", missing))
    elif len(ran) == len(parts):
        reported = {case.id for case in whole.cases}
        whole.cases += [gap for gap in coverage.gaps(whole) if gap.id not in reported]
    reproducers = {case: path for part in parts for case, path in part.reproducers.items()}
    return Report(whole, ", ".join(part.origin for part in parts), reproducers)


def _started(record: RunRecord) -> bool:
    """Returns whether the record has settings and coverage. A JUnit file or a failed start has neither."""
    return bool(record.profile) and all(case.id != f"{coverage.RUN}.started" for case in record.cases)


def _cases(parts: Sequence[Report]) -> list[CaseResult]:
    cases: dict[str, CaseResult] = {}
    origins: dict[str, str] = {}
    recheck_coverage = all(_started(part.record) for part in parts)
    for part in parts:
        own_gaps = {gap.id for gap in coverage.gaps(part.record)} if recheck_coverage else set()
        for case in part.record.cases:
            if case.id in own_gaps:
                continue
            if case.subsystem == coverage.RUN and case.outcome.red:
                shard = "\n  in shard {}/{}".format(*part.record.shard) if part.record.shard else ""
                earlier = f"{cases[case.id].message}\n" if case.id in cases else ""
                cases[case.id] = replace(case, message=f"{earlier}{case.message}{shard}")
            elif case.id in cases:
                advice = "each run a --label" if part.record.profile else "the files different names"
                raise BadInput(
                    f"{part.record.name}: {case.id} is there twice, in {origins[case.id]} and in "
                    f"{part.origin}. If these are different machines, give {advice}"
                )
            else:
                cases[case.id] = case
            origins[case.id] = part.origin
    return sorted(cases.values(), key=lambda case: (case.subsystem == coverage.RUN, case.id))


def _check_shards(parts: Sequence[Report], ran: Sequence[Report]) -> None:
    if not any(part.record.shard for part in parts):
        return
    _agree("number of shards", ((part, part.record.shard[1] if part.record.shard else 1) for part in parts))
    for setting in _SETTINGS:
        _agree(setting, ((part, getattr(part.record, setting)) for part in ran))
    # Each shard computes the split by itself. If they do not all agree, some cases run nowhere.
    versions = ((part, part.record.environment.get("gpucts")) for part in ran)
    _agree("version of gpucts", ((part, version) for part, version in versions if version))
    _agree("selection of cases", ((part, part.record.selection) for part in ran if part.record.selection))
    if not all(part.record.selection for part in ran):
        _agree("selection of cases", ((part, "some" if part.record.filtered else "all") for part in ran))
    if any(sum(case.subsystem != coverage.RUN for case in part.record.cases) > 1 for part in ran):
        for part in ran:
            if {case.id for case in part.record.cases} <= {gap.id for gap in coverage.gaps(part.record)}:
                raise BadInput(
                    f"these are not shards of one run: {part.origin} got no case, though another got several"
                )
    for (number, count), origins in group((p.record.shard or (1, 1), p.origin) for p in parts).items():
        if len(origins) > 1:
            where = " and in ".join(origins)
            raise BadInput(f"{parts[0].record.name}: shard {number}/{count} is there twice, in {where}")


def _agree(what: str, values: Iterable[tuple[Report, object]]) -> None:
    holders = {value: part for part, value in values}
    if len(holders) > 1:
        found = ", ".join(f"{value} in {part.origin}" for value, part in holders.items())
        raise BadInput(f"these are not shards of one run: the {what} is {found}")


def _environment(records: Sequence[RunRecord]) -> dict[str, str]:
    """Joins the parts' environments. Where they differ, the values are joined with " | "."""
    values = group(pair for record in records for pair in record.environment.items())
    for setting in _SETTINGS:
        if len(used := {str(getattr(record, setting)) for record in records}) > 1:
            values[setting] = list(used)
    starts = sorted(filter(None, (start_time(record.started) for record in records)))
    if starts and starts[-1] - starts[0] > ONE_NIGHT:
        values["started"] = [start.isoformat() for start in starts]
    if records[1:] and any(record.shard and record.filtered and not record.selection for record in records):
        values["selection"] = ["unknown"]
    return {key: " | ".join(sorted(set(found))) for key, found in values.items()}
