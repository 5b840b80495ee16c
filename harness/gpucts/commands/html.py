"""`gpucts html`: one page that needs no other file and no network."""

import argparse
import base64
import hashlib
from importlib.resources import files

import jinja2

from gpucts.fleet import nights, output, pictures, sources, summary, vendors
from gpucts.fleet.changes import Kind
from gpucts.fleet.cost_history import CostHistory
from gpucts.fleet.defect_list import DefectList
from gpucts.fleet.defects import Status
from gpucts.fleet.history import History
from gpucts.fleet.overview import BACKENDS, Overview, column
from gpucts.known import advice
from gpucts.session.options import user_path
from gpucts.util.text import counted, printable

_OPENING = rb"<!DOCTYPE html>.*<title>gpucts, "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places",
        nargs="+",
        type=user_path,
        metavar="DIR",
        help="report folders of any machines, shards and nights",
    )
    parser.add_argument(
        "-o", "--output", required=True, type=user_path, metavar="FILE", help="the HTML file to write"
    )


def run(arguments: argparse.Namespace) -> int:
    history = History()
    overview = Overview(nights.gather(arguments.places, history), [*history.words])
    output.write(arguments.output, render(overview), _OPENING)
    sizes = f"{counted(len(overview.devices), 'device')}, {counted(len(overview.nights), 'night')}"
    print(printable(f"{overview.verdict()}\n{sizes}; the page is {arguments.output}"))
    return 0


def render(overview: Overview) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gpucts.fleet", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"states": nights.states, "column": column, "counted": counted, "pictures": pictures}
    templates.globals |= {"advise": advice, "Status": Status}
    templates.filters["diagnosis"] = sources.diagnosis
    parts = (
        files("gpucts.fleet") / f"assets/{name}.js" for name in ("page", "defects", "maps", "cases", "costs")
    )
    script = "\n".join(part.read_text(encoding="utf-8") for part in parts)
    page = templates.get_template("page.html").render(
        overview=overview,
        backends=BACKENDS.values(),
        known=DefectList(device.report for device in overview.devices),
        vendors=vendors.side_by_side(overview.results),
        changes=overview.change_sections(),
        regression=summary.verdict(overview.changes),
        costs=CostHistory(
            [[c for run in night.runs.values() for c in run.costs] for night in overview.nights]
        ),
        costs_that_grew={change.heading for change in overview.changes if change.kind is Kind.COST_GREW},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return printable(page)
