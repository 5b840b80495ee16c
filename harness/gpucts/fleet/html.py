"""`gpucts html`: one page that needs no other file and no network."""

import argparse
import base64
import hashlib
from importlib.resources import files

import jinja2

from gpucts.errors import BadInput
from gpucts.files import write_atomically
from gpucts.fleet import digest, nights, pictures, vendors
from gpucts.fleet.overview import BACKENDS, Overview, column
from gpucts.fleet.plaintext import counted, printable
from gpucts.options import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places", nargs="+", type=user_path, metavar="DIR", help="report folders: machines, shards and nights"
    )
    parser.add_argument("-o", "--output", required=True, type=user_path, metavar="FILE", help="the page")


def run(arguments: argparse.Namespace) -> int:
    overview = Overview(nights.gather(arguments.places))
    if arguments.output.is_dir() or arguments.output.suffix.lower() in (".xml", ".json"):
        raise BadInput(f"{arguments.output}: -o names the page itself, such as report.html")
    try:
        write_atomically(arguments.output, render(overview))
    except OSError as error:
        raise BadInput(f"cannot write {arguments.output}: {error.strerror}") from error
    sizes = f"{counted(len(overview.devices), 'device')}, {counted(len(overview.nights), 'night')}"
    print(printable(f"{sizes}; the page is {arguments.output}"))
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
    script = (files("gpucts.fleet") / "assets/page.js").read_text(encoding="utf-8")
    page = templates.get_template("page.html").render(
        overview=overview,
        backends=BACKENDS.values(),
        vendors=vendors.side_by_side(overview.results),
        changes=digest.sections(overview.changes, complete=True),
        regression=digest.verdict(overview.changes),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return printable(page)
