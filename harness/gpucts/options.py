"""The options of a run, and the settings that they lead to."""

import argparse
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpucts import known
from gpucts.devices import Request, take_inventory
from gpucts.settings import Settings
from gpucts.subsystem import subsystem_named
from gpucts.workers import Workers

SMOKE_SEED = 0
AddOption = Callable[..., Any]


def _positive(text: str) -> float:
    try:
        if 0 < float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1e6, not {text!r}")


def _seconds(text: str) -> float:
    return 0 if text.strip() == "0" else _positive(text)


def _seed(text: str) -> int:
    if not re.fullmatch(r"\d{1,30}", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, not {text!r}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, not {text!r}")
    return int(match[1]), int(match[2])


def _label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text.strip()):
        raise argparse.ArgumentTypeError(f"expected up to 64 letters, digits, '.', '-' and '_', not {text!r}")
    return text.strip()


def _word(text: str) -> str:
    return text.strip().lower()


def user_path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --option=~/path alone


def add_device_options(add: AddOption) -> None:
    add("--device", action="append", metavar="D", help="auto, cpu, cuda, cuda:N, rocm or rocm:N; repeatable")
    add(
        "--driver-library",
        type=user_path,
        metavar="PATH",
        help="test this CUDA driver or HIP runtime, without torch",
    )
    add(
        "--call-timeout",
        type=_positive,
        default=60.0,
        metavar="S",
        help="a longer device call is a hang (60)",
    )


def add_known_options(add: AddOption) -> None:
    add(
        "--known",
        action="append",
        type=user_path,
        metavar="FILE",
        help="add a site's known defects; repeatable",
    )
    add("--no-known", action="store_true", help="switch all known defects off, so that each fails")


def add_run_options(add: AddOption) -> None:
    add_device_options(add)
    add_known_options(add)
    add(
        "--profile", type=_word, choices=("smoke", "nightly"), default="smoke", help="how much to run (smoke)"
    )
    add(
        "--seed", type=_seed, metavar="N", help="repeat a run; by default fixed for smoke and new for nightly"
    )
    add("--scale", type=_positive, default=1.0, metavar="X", help="multiply the number of examples")
    add(
        "--require", action="append", type=_word, metavar="NAME", help="fail if this subsystem judges nothing"
    )
    add("--label", type=_label, metavar="NAME", help="tells machines apart in file names and ids")
    add("--shard", type=_shard, metavar="I/N", help="run slice I of N, counted from 1")
    add(
        "--report-dir",
        type=user_path,
        default=Path("reports"),
        metavar="DIR",
        help="where reports go (reports)",
    )
    add("--shrink-timeout", type=_seconds, default=10.0, metavar="S", help="time to shrink each failure (10)")


def requests(options: argparse.Namespace, default: str = "auto") -> list[Request]:
    return [Request.parse(text) for text in options.device or [default]]


def decide(options: argparse.Namespace, workers: Workers, filtered: bool) -> Settings:
    workers.warm_up(with_torch=options.driver_library is None)
    required = [subsystem_named(name).name for name in dict.fromkeys(options.require or [])]
    defects = known.load_all(options.known or [])
    inventory = take_inventory(workers, requests(options), options.driver_library)
    default_seed = SMOKE_SEED if options.profile == "smoke" else secrets.randbelow(10**9)
    return Settings(
        devices=inventory.select(requests(options)),
        cpu=inventory.cpu,
        defects=defects,
        grant_known=not options.no_known,
        profile=options.profile,
        seed=default_seed if options.seed is None else options.seed,
        scale=options.scale,
        shard=options.shard,
        label=options.label,
        required=required,
        filtered=filtered,
        report_dir=options.report_dir,
        call_timeout=options.call_timeout,
        shrink_seconds=options.shrink_timeout,
    )
