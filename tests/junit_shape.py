"""What CI dashboards need of a JUnit file. Each rule names a reader that breaks without it."""

import re
from collections import Counter

from lxml import etree

_SECONDS = r"\d+(\.\d{1,3})?"  # Jenkins xunit takes three decimals, and no exponent
_COUNT, _NAME, _ANY = r"\d+", r".*\S.*", r".*"
_TOTALS = {"tests": _COUNT, "failures": _COUNT, "errors": _COUNT, "time": _SECONDS}
_RESULTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}
# Each element's attributes, and the pattern of its children. xunit refuses whatever it does not know.
_ELEMENTS = {
    "testsuites": (_TOTALS | {"name": _NAME}, "<testsuite>"),  # nested suites are flattened in different ways
    "testsuite": (
        _TOTALS | {"name": _NAME, "skipped": _COUNT, "timestamp": _ANY},
        "(<properties>)?(<testcase>)*",
    ),
    "properties": ({}, "(<property>)*"),
    "property": ({"name": _ANY, "value": _ANY}, ""),
    "testcase": (  # Buildkite needs both names, and Azure takes 512 characters
        {"classname": _NAME, "name": r"(?=.*\S).{1,512}", "time": _SECONDS},
        "(<failure>|<error>|<skipped>)?(<system-out>)?",
    ),
    "system-out": ({}, ""),
    **dict.fromkeys(_RESULTS, ({"message": _ANY, "type": _NAME}, "")),
}
_OPTIONAL = {"timestamp", "message"}
_MAX_TEXT_BYTES = 64_000  # GitHub's annotations
_MAX_CASES = 5000  # Buildkite
_MAX_BYTES = 30_000_000  # GitLab


def problems(root):
    if root.tag != "testsuites":
        yield f"the root is <{root.tag}>"
    for element in root.iter(*_ELEMENTS):
        yield from (f"<{element.tag}> {problem}" for problem in _element_problems(element))
    cases = list(root.iter("testcase"))
    names = Counter((case.get("classname"), case.get("name")) for case in cases)
    yield from (f"{name} is there twice" for name, count in names.items() if count > 1)  # GitLab keeps one
    if len(cases) > _MAX_CASES or len(etree.tostring(root)) > _MAX_BYTES:
        yield "the file is too large"


def _element_problems(element):
    attributes, children = _ELEMENTS[element.tag]
    yield from (f"lacks {name}" for name in attributes.keys() - element.keys() - _OPTIONAL)
    for name, value in element.items():
        if name not in attributes or not re.fullmatch(attributes[name], value, re.DOTALL):
            yield f"has {name}={value[:30]!r}"
    if not re.fullmatch(children, found := "".join(f"<{child.tag}>" for child in element)):
        yield f"holds {found[:100]}"
    if any(len(text.encode()) > _MAX_TEXT_BYTES for text in (element.text or "", *element.values())):
        yield "has too long a text"
    # Azure shows the attribute, and GitLab the body.
    if element.tag in _RESULTS and element.get("message", "").split() != (element.text or "").split():
        yield "has a message that is not its body"
    for tag, total in (_RESULTS | {"testcase": "tests"}).items():
        if total in element.attrib and element.get(total) != str(len(element.findall(f".//{tag}"))):
            yield f"miscounts its {total}"


class JUnitSchema:
    """These rules and, where there is one, an XML schema. It is used like one of lxml's."""

    def __init__(self, xsd=None):
        self._xsd = etree.XMLSchema(file=str(xsd)) if xsd else None

    def assertValid(self, report):
        found = list(problems(report.xpath("/*")[0]))
        assert not found, "\n".join(found)
        if self._xsd:
            self._xsd.assertValid(report)
