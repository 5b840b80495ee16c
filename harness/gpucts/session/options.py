"""The options of a run, and the settings that they lead to."""

import argparse
import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gpucts import registry
from gpucts.devices import Device
from gpucts.engine import implementations, interpreter, limits
from gpucts.engine.health import LEAST_SECONDS
from gpucts.engine.inventory import Inventory, Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.engine.settings import Settings
from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.registry import subsystem_named
from gpucts.reports.coverage import feature_name
from gpucts.session import traces

SMOKE_SEED = 0
AddOption = Callable[..., Any]
LISTING_OPTIONS = {
    "collectonly": ("--collect-only", "--collectonly", "--co"),
    "setuponly": ("--setup-only", "--setuponly"),
    "setupplan": ("--setup-plan", "--setupplan"),
    "showfixtures": ("--fixtures", "--funcargs"),
    "show_fixtures_per_test": ("--fixtures-per-test",),
    "cacheshow": ("--cache-show",),
    "help": ("--help", "-h"),
}
"""pytest's options that run no case and so must leave the reports alone: each one's attribute and flags."""


def only_lists(options: argparse.Namespace) -> bool:
    return any(getattr(options, name, None) for name in LISTING_OPTIONS)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1e6, not {text!r}")


def _seconds(text: str) -> float:
    return 0 if text.strip() == "0" else _positive(text)


def seed(text: str) -> int:
    if not re.fullmatch(r"\d{1,30}", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, not {text!r}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, not {text!r}")
    return int(match[1]), int(match[2])


def label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text.strip()):
        raise argparse.ArgumentTypeError(f"expected up to 64 letters, digits, '.', '-' and '_', not {text!r}")
    return text.strip()


def _word(text: str) -> str:
    return text.strip().lower()


def user_path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --option=~/path alone


def _duration(text: str) -> float:
    units, written = {"h": 3600, "m": 60, "s": 1}, text.lower().replace(" ", "")
    parts = re.findall(r"(\d{1,9}(?:\.\d+)?)([hms])", written)
    seconds = sum(float(amount) * units[unit] for amount, unit in parts)
    if "".join(map("".join, parts)) != written or not 0 < seconds <= 1e7:
        raise argparse.ArgumentTypeError(
            f"expected a time with its unit, as in 150s, 30m or 8h, not {text!r}"
        )
    return seconds


def add_device_options(add: AddOption) -> None:
    many = partial(add, action="append", default=[])
    add("--python", metavar="PATH", help="the Python whose torch is tested (default: gpucts's own)")
    many(
        "--cases",
        type=user_path,
        metavar="PATH",
        help="add the elementwise operator in this .py file, or the subsystem in this folder; repeatable",
    )
    many(
        "--impl",
        metavar="NAME=MODULE:FUNCTION",
        help="check this function in place of torch's segment_reduce, igamma or igammac; repeatable",
    )
    many("--device", metavar="D", help="auto, cpu, cuda, cuda:N, rocm or rocm:N; repeatable")
    add(
        "--driver-library",
        type=user_path,
        metavar="PATH",
        help="test this CUDA driver or HIP runtime library directly, without torch",
    )
    add(
        "--call-timeout",
        type=_positive,
        default=60.0,
        metavar="S",
        help="an input that takes more seconds than this counts as a hang (default: 60)",
    )
    add("--allow-gpu-faults", action="store_true", help="also run the cases that fault the GPU on purpose")


def add_known_options(add: AddOption) -> None:
    many = partial(add, action="append", default=[])
    many(
        "--known", type=user_path, metavar="FILE", help="add the known defects in this TOML file; repeatable"
    )
    add("--no-known", action="store_true", help="report known defects as failures, not as expected failures")


def add_run_options(add: AddOption) -> None:
    add_device_options(add)
    add_known_options(add)
    many = partial(add, action="append", default=[], type=_word)
    many("--subsystem", metavar="NAME", help="run only this subsystem; repeatable")
    many(
        "--require",
        metavar="NAME[:FEATURE]",
        help="fail unless this subsystem or feature was checked on every device; repeatable",
    )
    add(
        "--trace",
        action="append",
        default=[],
        dest="traces",
        type=user_path,
        metavar="FILE",
        help="replay this file from torch.cuda.memory._dump_snapshot, and report its peak; repeatable",
    )
    add(
        "--profile",
        type=_word,
        choices=("smoke", "nightly"),
        help="how many inputs to try (default: smoke, or nightly with --duration)",
    )
    add(
        "--seed",
        type=seed,
        metavar="N",
        help="the seed for generated inputs (default: 0 for smoke, random for nightly)",
    )
    add(
        "--scale",
        type=_positive,
        default=1.0,
        metavar="X",
        help="multiply the number of generated inputs by X",
    )
    add(
        "--duration",
        type=_duration,
        metavar="T",
        help="keep trying new inputs for this long, as in 150s, 30m or 8h",
    )
    add(
        "--deadline",
        type=_duration,
        metavar="T",
        help="stop after this long; cases that did not run are errors",
    )
    add("--label", type=label, metavar="NAME", help="a name for this machine in file names and report ids")
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="split the cases into N shards and run shard I, counted from 1",
    )
    add(
        "--report-dir",
        type=user_path,
        default="reports",
        metavar="DIR",
        help="the folder for the reports (default: reports)",
    )
    add(
        "--shrink-timeout",
        type=_seconds,
        default=10.0,
        metavar="S",
        help="seconds to spend on shrinking each failing input (default: 10)",
    )


def add_internal_options(add: AddOption) -> None:
    """Adds the options through which gpucts's commands talk to the plugin. Users never see them."""
    hidden = partial(add, help=argparse.SUPPRESS)
    hidden("--ids-as-arguments", action="store_true")  # and not paths, as in plain pytest
    hidden("--assume-devices", action="store_true")  # for listing the cases without torch
    hidden("--settings-from", type=Path)  # the gpucts.toml that the header names
    hidden("--replay-without-settings", action="store_true")


def requests(options: argparse.Namespace, default: str = "auto") -> list[Request]:
    return [Request.parse(text) for text in options.device or [default]]


def set_up(workers: Workers, python: str | None, call_timeout: float, with_torch: bool) -> None:
    workers.python, workers.start_seconds = python, max(LEAST_SECONDS, 3 * call_timeout)
    workers.warm_up(with_torch)


def start_workers(options: argparse.Namespace, workers: Workers) -> None:
    """Starts the fork server. Call `registry.add_folders` first, or workers cannot import those folders."""
    limits.require_limits(with_gpu=False)
    python = None if options.python is None else interpreter.find(options.python)
    set_up(workers, python, options.call_timeout, options.driver_library is None)


def find_devices(options: argparse.Namespace, workers: Workers, wanted: Sequence[Request]) -> Inventory:
    inventory = take_inventory(workers, wanted, options.driver_library)
    return implementations.added_to(inventory, options.impl, workers)


def _assumed_devices(options: argparse.Namespace) -> list[Device]:
    """Returns the devices that a run would probably find, without starting the interpreter under test."""
    given = implementations.parse(options.impl)
    likely = dict.fromkeys((request.likely_backend, request.index or 0) for request in requests(options))
    return [Device(backend, index, implementations=given) for backend, index in likely]


def requirement(text: str) -> str:
    name, colon, feature = (part.strip() for part in text.partition(":"))
    features = [feature_name(feature) for feature in subsystem_named(name).features]
    if colon and feature_name(feature) not in features:
        raise BadInput(f"--require {text}: the features of {name} are {', '.join(features) or 'none'}")
    return name + colon + feature_name(feature)


def decide(options: argparse.Namespace, workers: Workers, all_paths: bool) -> Settings:
    registry.add_folders(options.cases)
    if not options.assume_devices:
        start_workers(options, workers)
    required = list(dict.fromkeys(map(requirement, options.require)))
    subsystems = [subsystem_named(name).name for name in options.subsystem]
    subsystems = subsystems or implementations.subsystems_of(options.impl)
    defects = entries.load_all(options.known)
    job_traces = traces.read_all(options.traces)
    problems: dict[str, str] = {}
    if options.assume_devices:
        devices, cpu = _assumed_devices(options), None
    else:
        inventory = find_devices(options, workers, requests(options))
        devices, problems = inventory.admit(requests(options), workers, options.call_timeout)
        cpu = inventory.cpu
    default_seed = SMOKE_SEED if options.profile == "smoke" else secrets.randbelow(10**9)
    selectors = ("wanted_cases", "keyword", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
    same_subject = {
        "python": [workers.python],
        "driver-library": [options.driver_library],
        "cases": options.cases,
        "impl": options.impl,
        "known": [] if options.no_known else options.known,
    }
    replay_options = [f"--{flag}={value}" for flag in same_subject for value in same_subject[flag] if value]
    if options.allow_gpu_faults:
        replay_options.append("--allow-gpu-faults")
    if options.replay_without_settings:  # or the folder's gpucts.toml would bring back what this run left out
        replay_options.append("--no-config")
    as_typed = ("profile", "scale", "shard", "label", "report_dir", "call_timeout", "duration")
    return Settings(
        **{name: getattr(options, name) for name in as_typed},
        devices=devices,
        cpu=cpu,
        defects=defects,
        grant_known=not options.no_known,
        seed=default_seed if options.seed is None else options.seed,
        required=required,
        filtered=not all_paths or any(getattr(options, name, None) for name in selectors),
        shrink_seconds=options.shrink_timeout,
        python=workers.python,
        cases=[folder.resolve() for folder in options.cases],
        subsystems=subsystems,
        all_paths=all_paths,
        config_file=options.settings_from,
        marks=options.markexpr,
        allow_gpu_faults=options.allow_gpu_faults,
        traces=job_traces,
        replay_options=replay_options,
        problems={slug: {"device": problem} for slug, problem in problems.items()},
    )
