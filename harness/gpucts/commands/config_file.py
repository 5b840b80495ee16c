"""Reads `gpucts.toml`, and turns it into the options that the command line does not give itself.

The options are taken from the commands' own parsers, so a new option needs no entry here. Processes that a
run starts get the finished command line, and never read the file.
"""

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomli

from gpucts.errors import BadInput
from gpucts.util.files import MIB, read_text
from gpucts.util.text import did_you_mean, printable

DEFAULT_FILE = Path("gpucts.toml")
_NOT_KEYS = {"h", "help", "pytest-help", "config", "no-config"}
_PATH_METAVARS = ("PATH", "FILE", "DIR")

Options = dict[str, argparse.Action]
"""A command's options, by their names without the leading dashes."""


@dataclass
class CommandLine:
    typed: list[str]
    """What the user typed, without the options that choose the file or switch its keys off."""
    file: Path | None = None
    from_file: list[str] = field(default_factory=list)
    overrides_default_file: bool = False
    """Whether the current folder has a gpucts.toml of which this command leaves something out."""
    problems: list[str] = field(default_factory=list)
    """What is wrong with the file. Its other keys still say where the report of that error belongs."""

    @property
    def words(self) -> list[str]:
        return [*self.from_file, *self.typed]

    def require_valid_file(self) -> None:
        if self.problems:
            raise BadInput("\n".join(self.problems))

    def explain(self) -> None:
        """Follows an error about usage, since the option at fault may be one that the user did not type."""
        if self.from_file and not self.problems:
            print(printable(f"gpucts: {self.file} added {shlex.join(self.from_file)}"), file=sys.stderr)


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds the file's own options. `complete` takes them out of the command line before it is parsed."""
    group = parser.add_argument_group("settings file (--no-KEY ignores one of its keys)")
    group.add_argument(
        "--config", type=Path, metavar="FILE", help=f"read options from FILE (default: ./{DEFAULT_FILE})"
    )
    group.add_argument("--no-config", action="store_true", help="read no settings file")


def subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return {name: child for group in groups for name, child in group.choices.items()}


def options_of(parser: argparse.ArgumentParser) -> Options:
    """Returns the options that can be keys, including those of subcommands."""
    found = {flag.lstrip("-"): action for action in parser._actions for flag in action.option_strings}
    for child in subcommands(parser).values():
        found |= options_of(child)
    return {name: action for name, action in found.items() if name not in _NOT_KEYS}


def complete(
    typed: Sequence[str], parser: argparse.ArgumentParser, all_keys: Callable[[], Iterable[str]]
) -> CommandLine:
    """Adds the file's options to a command line. `all_keys` returns the keys of every command."""
    options = options_of(parser)
    own, rest = _take_own_options(typed, options)
    line = CommandLine(rest)
    if not own.no_config:
        found = DEFAULT_FILE if os.path.lexists(DEFAULT_FILE) else None
        line.file = Path(os.path.expanduser(own.config)) if own.config else found
    line.overrides_default_file = DEFAULT_FILE.exists() and line.file != DEFAULT_FILE
    if line.file is None:
        return line
    try:
        settings = _read(line.file)
    except BadInput as error:
        line.problems.append(str(error))
        return line
    decided = [options[key] for key in own.ignored] + [*_typed_options(rest, options, parser.allow_abbrev)]
    for key, value in settings.items():
        try:
            if key not in options:
                _require_known(key, value, all_keys())
                continue
            words = _as_words(options[key], value, line.file.parent)
        except BadInput as error:
            line.problems.append(f"{line.file}: {key:.100}: {error}")
            continue
        if options[key] in decided:
            line.overrides_default_file |= DEFAULT_FILE.exists()
        else:
            line.from_file += words
    return line


def _take_own_options(typed: Sequence[str], options: Options) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_options(parser)
    for key in options:
        if f"no-{key}" not in options:  # --no-known is an option in its own right
            parser.add_argument(f"--no-{key}", dest="ignored", action="append_const", const=key, default=[])
    parser.set_defaults(ignored=[])
    try:
        return parser.parse_known_args(typed)
    except argparse.ArgumentError as error:
        raise BadInput(str(error)) from error


def _typed_options(typed: Sequence[str], options: Options, abbreviated: bool) -> Iterator[argparse.Action]:
    for word in typed[: typed.index("--")] if "--" in typed else typed:
        if not word.startswith("-"):
            continue
        name = word[2:].partition("=")[0] if word.startswith("--") else word[1:2]
        if name in options:
            yield options[name]
        elif abbreviated and word.startswith("--"):
            yield from (action for key, action in options.items() if key.startswith(name))
        if f"no-{name}" in options:  # --known FILE wins over no-known = true
            yield options[f"no-{name}"]


def _read(path: Path) -> dict[str, object]:
    try:
        written = tomli.loads(read_text(path, MIB))
    except (ValueError, RecursionError) as error:
        raise BadInput(f'{path}: not valid TOML: {error}. A line looks like python = "/opt/env"') from error
    settings: dict[str, object] = {}
    for spelling, value in written.items():
        key = spelling.strip().lstrip("-").lower().replace("_", "-")
        if key in settings:
            raise BadInput(f"{path}: {key:.100}: it is set twice")
        settings[key] = value
    return settings


def _require_known(key: str, value: object, keys: Iterable[str]) -> None:
    if isinstance(value, dict):
        raise BadInput("the file has no sections; write every key at the top")
    if key not in (known := {*keys}):
        raise BadInput(f"no command has this option. {did_you_mean(key, known, count=1)}")


def _as_words(action: argparse.Action, value: object, folder: Path) -> list[str]:
    flag = max(action.option_strings, key=len)
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise BadInput(f"expected true or false, without quotes, not {value!r:.100}")
        return [flag] if value else []
    values = [value]
    if isinstance(action, argparse._AppendAction):
        if isinstance(value, list):
            values = value
        elif isinstance(value, dict) and "=" in str(action.metavar):
            values = [f"{name}={each}" for name, each in value.items()]
    return [f"{flag}={_as_text(action, each, folder)}" for each in values]


def _as_text(action: argparse.Action, value: object, folder: Path) -> str:
    """Returns one value as it would be typed in the current folder, after the option's own checks."""
    if isinstance(value, list | dict):
        raise BadInput(f"expected one value, not a {'list' if isinstance(value, list) else 'table'}")
    if isinstance(value, bool):
        raise BadInput(f"expected a value ({action.metavar or action.dest}), not true or false")
    text = str(value).strip()
    if not text or "\0" in text:
        raise BadInput(f"expected a value ({action.metavar or action.dest}), not {value!r:.100}")
    try:
        parsed = action.type(text) if callable(action.type) else text
    except (argparse.ArgumentTypeError, ValueError, RuntimeError, BadInput) as error:
        raise BadInput(str(error)) from error
    if action.choices and parsed not in action.choices:
        raise BadInput(f"expected one of {', '.join(map(str, action.choices))}, not {value!r:.100}")
    if not isinstance(value, str) and isinstance(parsed, str | Path):
        raise BadInput(f"expected text in quotes, not {value}")
    if isinstance(parsed, Path):
        return str(folder / parsed)
    if action.metavar == "NAME=MODULE:FUNCTION" and folder != Path():
        return _with_module_in(folder, text)
    if action.metavar in _PATH_METAVARS and ("/" in text or os.path.exists(folder / text)):
        return os.path.abspath(folder / os.path.expanduser(text))
    return text  # this includes the name of a program on PATH


def _with_module_in(folder: Path, text: str) -> str:
    """Replaces MODULE by its path, if it is a file or a module that lies beside the settings file."""
    name, _, target = text.partition("=")
    module, _, function = (part.strip() for part in target.rpartition(":"))
    if module.endswith(".py"):
        return f"{name}={folder / os.path.expanduser(module)}:{function}"
    stem = folder / module.replace(".", "/")
    found = [path for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)]
    return f"{name}={found[0]}:{function}" if found else text
