"""Loads an elementwise operator from one file, which defines `kernel` and `OPERATOR`."""

import sys
import tokenize
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np

from gpucts.devices import Device
from gpucts.errors import BadInput
from gpucts.host import Implementation
from gpucts.subsystem import Prober, Subsystem, Support
from gpucts.util.splitting import split
from gpucts.worker.implementations import examine
from gpucts.workers import WorkerFailure
from gpucts_cases.kits.elementwise import families
from gpucts_cases.kits.elementwise.cases import cases
from gpucts_cases.kits.elementwise.operator import Domain, Elementwise, Function, Operator
from gpucts_cases.kits.elementwise.subsystem import subsystem
from gpucts_reference.conditioning import Float64Formula, Formula
from gpucts_reference.formats import FORMATS

_RESULT = "result"
_RESERVED = (
    *("functions", "dtype", "upstream", "form", "types", "layouts", "repeat", "mode", "variant", "tiles"),
    *("attempt", "spell", "shares", "size", "tensor", "quantity", "kernel", "out", "f", "got", _RESULT),
)
"""Calls, facts and scripts use these names, so no argument may."""


def load(path: Path, name: str, module: ModuleType) -> tuple[Subsystem, dict[str, Callable[..., None]]]:
    """Runs what `OPERATOR` needs in `module`, and returns the subsystem and its cases.

    What `kernel` needs runs only in the interpreter under test.
    """
    with _blamed_on(path, "it fails on import"):
        with tokenize.open(path) as file:
            kernel_source, own_source = split(file.read(), str(path), "kernel", "OPERATOR")
        module.__file__ = str(path)
        sys.path.insert(0, str(path.parent))
        try:
            exec(compile(own_source, path, "exec"), vars(module))
        finally:
            sys.path.remove(str(path.parent))
    if not kernel_source:
        raise BadInput("it defines no `kernel`, the function to check")
    if not isinstance(declared := getattr(module, "OPERATOR", None), Elementwise):
        raise BadInput("it does not set `OPERATOR = Elementwise(...)`")
    operator = _operator(declared, name)
    _try_formulas(operator, path)
    kernel = Implementation(
        label=f"{path.name}:kernel",
        module=f"gpucts_kernel_{name}",
        function="kernel",
        folder=str(path.parent),
        file=str(path),
        source=kernel_source,
        settings={
            "result": _RESULT,
            "arguments": [*operator.domains],
            "differentiable": operator.differentiable,
        },
    )
    made = subsystem(operator)

    def survey(device: Device, probe: Prober) -> Support:
        if problem := probe(examine, {"implementation": kernel}).get("problem"):
            raise WorkerFailure("exception", f"{kernel['label']}: {problem}", "")
        return replace(made.survey(device, probe), findings={"kernel": kernel["label"]})

    return replace(made, survey=survey, implementations={name: kernel}), cases(operator)


def _operator(declared: Elementwise, name: str) -> Operator:
    domains = declared.domains
    if not (isinstance(domains, dict) and domains and all(isinstance(d, Domain) for d in domains.values())):
        raise BadInput('domains needs a Domain for each argument, as in {"x": Domain()}')
    for argument, domain in domains.items():
        if argument in _RESERVED or not str(argument).isidentifier():
            raise BadInput(f"an argument cannot be called {argument!r}; choose another name")
        if not domain.low < domain.high:
            raise BadInput(f"the domain of {argument} is empty")
    if not isinstance(declared.derivatives, dict) or not declared.derivatives.keys() <= domains.keys():
        raise BadInput(f"derivatives must be a dict whose keys are among the arguments: {', '.join(domains)}")

    def precise(formula: Formula) -> Formula:
        return formula if declared.long_double else Float64Formula(formula, declared.reference_error)

    derivatives = {by: precise(declared.derivatives[by]) for by in domains if by in declared.derivatives}
    return Operator(
        name,
        f"{__package__}.worker.runner:run_kernel",
        domains,
        {_RESULT: Function(precise(declared.reference), derivatives)},
        without=["special", "method", "in_place", "out"],
    )


def _try_formulas(operator: Operator, path: Path) -> None:
    """Calls each formula once, so that a mistake in it is one error and does not fail every case."""
    points = families.sample(operator, ["moderate"], 4, FORMATS["float64"], np.random.default_rng(0))
    function = operator.functions[_RESULT]
    formulas = {f"the derivative in {by}": each for by, each in function.derivatives.items()}
    for title, formula in {"the reference": function.value, **formulas}.items():
        with _blamed_on(path, f"{title} fails on NumPy arrays"), np.errstate(all="ignore"):
            np.asarray(formula(*points.astype(np.longdouble)), np.longdouble).reshape(points[0].shape)


@contextmanager
def _blamed_on(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        message = f"{what}: {type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
        if isinstance(error, ModuleNotFoundError):
            message += (
                f". The reference runs in gpucts's own environment, {sys.prefix}. "
                "Add the package there, as with `uv tool install --with` or `pipx inject gpucts`"
            )
        raise BadInput(message) from error
