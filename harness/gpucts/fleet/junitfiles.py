"""Reads JUnit files from gpucts or from any other test runner."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from gpucts.errors import BadInput
from gpucts.record import CLASS_SEPARATOR, CaseResult, Outcome, RunRecord
from gpucts.reports import migration
from gpucts.reports.coverage import run_error
from gpucts.reports.loading import start_time
from gpucts.util.files import MIB, read_bytes

_MAX_BYTES = 64 * MIB
_MAX_DEPTH = 100
_MAX_ELEMENTS = 500_000
_RESULTS = {"error": Outcome.ERROR, "failure": Outcome.FAILED, "skipped": Outcome.SKIPPED}  # worst first
_OUTCOME_NAMES = frozenset(Outcome)


def parse(path: Path) -> Element:
    """Uses expat directly, since ElementTree cannot be stopped at an entity declaration or a limit."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        if not depth and tag not in ("testsuites", "testsuite"):
            raise ValueError(f"its root is <{tag}>, not <testsuites> or <testsuite>")
        depth, elements = depth + 1, elements + 1
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {_MAX_DEPTH}")
        if elements > _MAX_ELEMENTS:
            raise ValueError(f"it has more than the limit of {_MAX_ELEMENTS:,} elements")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def doctype(name: str, system_id: str | None, public_id: str | None, has_declarations: int) -> None:
        if has_declarations:
            raise ValueError("its DOCTYPE holds declarations, and entities are never expanded")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, doctype
    try:
        parser.Parse(read_bytes(path, _MAX_BYTES), True)
    except expat.ExpatError as error:
        raise BadInput(f"{path}: truncated or malformed XML: {error}") from error
    except (ValueError, LookupError) as error:
        raise BadInput(f"{path}: not a usable JUnit file: {error}") from error
    return builder.close()


def check_agreement(path: Path, record: RunRecord) -> None:
    cases = list(parse(path).iter("testcase"))
    shown = len(cases), sum(any(child.tag in ("failure", "error") for child in case) for case in cases)
    recorded = len(record.cases), sum(case.outcome.red for case in record.cases)
    # A run that was killed between its two writes leaves the JUnit file one step behind, and red.
    if shown != recorded and all(case.get("name") != "run.finished" for case in cases):
        counts = "it has {} cases, {} of them red, but its record has {} and {}".format(*shown, *recorded)
        raise BadInput(f"{path}: {counts}; they are not from one run")


def as_record(root: Element, name: str) -> RunRecord:
    """Converts the file to a record for a device called `name`. Cases with the same name are numbered."""
    suite = next(root.iter("testsuite"), root)
    ours = suite.get("name", "").startswith("gpucts.")
    class_prefix = f"{suite.get('name')}.".removeprefix("gpucts.") if ours else ""
    started = suite.get("timestamp", "").strip()
    record = RunRecord(name, started=started if start_time(started) else "")
    shard = suite.find("properties/property[@name='shard']")
    if ours and shard is not None and (match := re.fullmatch(r"(\d{1,4})/(\d{1,4})", shard.get("value", ""))):
        record.shard = int(match[1]), int(match[2])
    taken: Counter[str] = Counter()
    for group, element in _results(root, ""):
        group = group.removeprefix(class_prefix)
        title = element.get("name", "").strip() or "unnamed"
        whole_id = ours and title.startswith(f"{group}.")
        case_id = first_choice = title if whole_id else f"{group}{CLASS_SEPARATOR}{title}"
        while taken[case_id]:
            taken[first_choice] += 1
            case_id = f"{first_choice} ({taken[first_choice]})"
        taken[case_id] = 1
        record.cases.append(_case(case_id, element, ours))
    # A producer that died may have left its totals and not the case.
    totals = (s.get(kind, "") for s in (root, *root.iter("testsuite")) for kind in ("failures", "errors"))
    if any(total.strip("0 ").isdigit() for total in totals) and not any(c.outcome.red for c in record.cases):
        record.cases.append(run_error("totals", "its totals count a failure that none of its cases shows"))
    return record


def _results(parent: Element, suite_name: str) -> Iterator[tuple[str, Element]]:
    """Yields each testcase with its class. A suite's own failure, as in its set-up, counts as a testcase."""
    if parent.tag == "testsuite":
        suite_name = parent.get("name", suite_name)
    if parent.tag == "testcase" or any(child.tag in ("failure", "error") for child in parent):
        yield (parent.get("classname") or suite_name).strip(), parent
    for child in parent:
        yield from _results(child, suite_name)


def _case(case_id: str, element: Element, ours: bool) -> CaseResult:
    results = [child for tag in _RESULTS for child in element.findall(tag)]
    case = CaseResult(case_id, _RESULTS[results[0].tag] if results else Outcome.PASSED)
    if results and ours and (stated := results[0].get("type", "")) in _OUTCOME_NAMES:
        case.outcome = Outcome(stated) if Outcome(stated).red == case.outcome.red else case.outcome
    if not results and element.get("status", "").lower() in ("notrun", "disabled", "skipped"):
        case.outcome = Outcome.SKIPPED  # GoogleTest and CTest say so in this attribute alone
    if ours and (known_case := re.fullmatch(r"\w+\.known\.([^:]+)", case_id)):
        case.defect = known_case[1]
    case.message = "\n".join(filter(None, map(_text, results)))
    migration.complete_case(case, element.findtext("system-out", "") if ours else "")
    seconds = re.fullmatch(r"\d{1,12}(\.\d*)?([eE]-\d+)?", element.get("time", "").strip())
    case.seconds = float(seconds[0]) if seconds else 0
    return case


def _text(result: Element) -> str:
    """Returns a result's message, which test runners put in the attribute, in the body or in both."""
    message, body = result.get("message", "").strip(), "".join(result.itertext()).strip()
    repeated = "".join(message.split()) in "".join(body.split())
    return body if repeated else f"{message}\n{body}".strip()
