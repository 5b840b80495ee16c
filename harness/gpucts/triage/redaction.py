"""Takes secrets, and the names of machines, users and folders, out of text that will be posted in public."""

import ast
import getpass
import ipaddress
import re
import socket
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from gpucts.util.text import counted

# No pattern can find every name, so only the lines of a worker's output that describe an error are kept.
_OUTPUT = re.compile(r"^(#? {2,3})last output:\n((?:\1  .*\n?|#?\n(?=#?\n|\1  ))+)", re.MULTILINE)
_SOURCE_LINES = re.compile(r'^((#? +)File ".*\n)(?:\2  .*\n)+', re.MULTILINE)
_ERROR_LINE = re.compile(
    r'^Traceback|^File "|^frame #\d|^[\w.]*(Error|Exception)\b|^Fatal Python error|^terminate called'
    r"|^what\(\)|Assertion .* failed|(CUDA|HIP) error|HSA_STATUS_ERROR|Memory access fault"
    r"|^(\w+\(\): |double free|corrupted |\*\*\* .* detected)"
)

_PUBLIC_URL = re.compile(
    r"https?://(([\w-]+\.)*(pytorch\.org|nvidia\.com|amd\.com|python\.org)|github\.com/(pytorch|ROCm))"
    r"(/[\w/.#-]*)?[,;)]*"
)
_URL = re.compile(r"\b[a-z][a-z\d+]{0,15}://[^\s\"'<>]+")
_ADDRESS = re.compile(
    r"(?<![\w.:])(\d{1,3}(\.\d{1,3}){3}|[\da-f]{0,4}(:[\da-f]{0,4}){2,7})(?!\w|\.\d)", re.IGNORECASE
)
_SECRET_KEY = r"(?:token|secret|passw(?:or)?d|credentials?|(?:api|access|private)[_-]?key|authorization)"
_REPLACED = {
    rf"(?i)({_SECRET_KEY}\w*[\"']?\s*[=:]\s*|--[\w-]*{_SECRET_KEY} +|\bBearer +)"
    r"""(?:(?:Bearer|Basic) +)?(?:"[^"\n]*"|'[^'\n]*'|\S+)""": r"\1SECRET",
    r"\b(?:gh[a-z]_|github_pat_|glpat-|hf_|sk-|xox[a-z]-|AKIA|eyJ)[\w.-]{16,}": "SECRET",
    r"(?i)\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b": "UUID",
    r"(?i)\b[\da-f]{2}(?::[\da-f]{2}){5}\b": "ADDRESS",
    r"(?<![\w/.)\]…])(?:~|/[^\s/\"':]+)(?:/[^\s/\"':]+)*/(?=[^\s/])": "…/",
}
_HOSTS = (
    r"(?<![\w.-])((?:[\w-]+\.)+(?:com|net|org|io|ai|edu|gov|cloud|internal|local|localdomain|corp|lan))\b",
    r"\w@([a-zA-Z][\w.-]*\w)",
    r"(?<![\w.-])([a-zA-Z][\w-]*\w):(?:\d{4,5}\b|/\w|\d+:\d+ )",  # a port, an export, or NCCL's prefix
    r"(?i)\b(?:host|hostname|node|server|addr)[\"']?\s*=\s*[\"']?([a-zA-Z][\w.-]*\w)",
    r"(?i)\b(?:host|hostname|node|server|machine):? [\"']?([a-zA-Z][a-zA-Z-]{2,}\d[\w.-]*)(?<!\.)",
)
_USERS = (r"/(?:home|Users)/([^/\s\"']+)", r"(?<![\w.-])([a-zA-Z][\w.-]*\w)@[a-zA-Z]")
_TABLE_VALUE = re.compile(r"""(?<=': )('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class Redactor:
    def __init__(self, message: str) -> None:
        """Learns host and user names from this machine and from `message`, to remove them everywhere."""
        self._names = {socket.gethostname(): "HOST", Path.home().name: "USER"}
        with suppress(OSError, KeyError):
            self._names[getpass.getuser()] = "USER"
        hosts = re.findall(r"://(?:\S*@)?([a-zA-Z][\w.-]*\w)", _PUBLIC_URL.sub("", message))
        rest = _URL.sub(" ", message)
        self._names |= {name: "USER" for pattern in _USERS for name in re.findall(pattern, rest)}
        hosts += [socket.gethostname(), *(name for pattern in _HOSTS for name in re.findall(pattern, rest))]
        self._names |= {name: "HOST" for host in hosts for name in (host, host.partition(".")[0])}

    def text(self, text: str) -> str:
        """Redacts a failure's message, which may end with a worker's output."""
        text = _URL.sub(_url, _OUTPUT.sub(_error_lines, text))
        for pattern, replacement in _REPLACED.items():
            text = re.sub(pattern, replacement, text)
        return self.names(_ADDRESS.sub(_address, text))

    def names(self, text: str) -> str:
        """Redacts only host and user names. Use it for versions, which can look like IP addresses."""
        for name in sorted(filter(None, self._names), key=len, reverse=True):
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", self._names[name], text)
        return text

    def script(self, source: str) -> str:
        """Redacts a script's opening comment and its feature probe's findings, so that it still runs."""
        opening = re.findall(r"\A(?:#.*\n)*", source)[0]
        code = re.sub(r"(?m)^    host = Host\(.*", self._findings, source.removeprefix(opening))
        return self.text(opening) + code

    def _findings(self, line: re.Match[str]) -> str:
        def redacted(literal: re.Match[str]) -> str:
            value = ast.literal_eval(literal[0])
            return repr(Redactor(value).text(value))

        return _TABLE_VALUE.sub(redacted, line[0])


def _error_lines(output: re.Match[str]) -> str:
    indent, lines = output[1], [f"{output[1]}last output:"]
    for is_error, alike in groupby(_SOURCE_LINES.sub(r"\1", output[2]).splitlines(), _is_error_line):
        run = list(alike)
        lines += run if is_error else [f"{indent}  ({counted(len(run), 'line')} left out)"]
    return "\n".join(lines) + "\n"


def _is_error_line(line: str) -> bool:
    return bool(_ERROR_LINE.search(line.lstrip("# ")))


def _url(found: re.Match[str]) -> str:
    return found[0] if _PUBLIC_URL.fullmatch(found[0]) else "URL"


def _address(found: re.Match[str]) -> str:
    with suppress(ValueError):
        if not ipaddress.ip_address(found[0]).is_unspecified:
            return "ADDRESS"
    return found[0]
