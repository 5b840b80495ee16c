"""Calls an elementwise operator in every form that a user can. calls.py describes a call."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.kits.elementwise.worker.attempts import attempts
from gpucts_cases.kits.worker import implementations
from gpucts_cases.kits.worker.modes import run_in_mode, traced_outcome
from gpucts_cases.kits.worker.programs import Program, Tensors, contiguous_copy
from gpucts_cases.tensors import (
    Placed,
    SideEffect,
    gradients,
    outcome,
    repeated_on,
    side_effects,
    side_effects_on,
)

Spellings = Mapping[str, Callable[..., torch.Tensor]]
"""One function's callables, by form: "function" and optionally "special", "method" and "in_place"."""
_UNWRITTEN = -7.0
"""What `out` holds before the call."""


def spellings(name: str, special: str | None = None) -> Spellings:
    """Returns the callables of one of torch's own operators.

    `special` is its name in `torch.special`, if any.
    """
    return {
        "function": getattr(torch, name),
        **({"special": getattr(torch.special, special)} if special else {}),
        "method": getattr(torch.Tensor, name),
        "in_place": getattr(torch.Tensor, f"{name}_"),
    }


def _spelling(form: str) -> str:
    """Returns the key in `Spellings` of the callable that this form uses."""
    if form == "special_out":
        return "special"
    return "function" if "out" in form else form


def _public_name(function: Callable[..., torch.Tensor]) -> str | None:
    """Returns the name by which a script can call the function. A method's name begins with a dot."""
    name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", None))
    owners = {
        "torch.": torch,
        "torch.special.": torch.special,
        ".": torch.Tensor,
        f"{module}.": sys.modules.get(module),
    }
    for prefix, owner in owners.items():
        for short in (name, *getattr(owner, "__dict__", ())):
            if inspect.getattr_static(owner, short, None) is function:
                return prefix + short
    return None


def _optional_part(call: Call) -> str:
    """Describes what the call asks for beyond a plain result and gradient."""
    if "mode" in call:
        return f"in the mode {call['mode']}"
    if "attempt" in call:
        return f"the feature {call['attempt']}"
    if "again_in" in call:
        return f"a second derivative in {call['again_in']}"
    return "with out=" if "form" in call else ""


def type_of(call: Call, name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, call.get("types", {}).get(name, call["dtype"]))
    return dtype


def place(call: Call, name: str, values: torch.Tensor, host: Host, writable: bool = False) -> Placed:
    layout = call.get("layouts", {}).get(name)
    values, lazy = values.to(type_of(call, name)), not host.implementations
    return Placed(values, layout, host.torch_device, writable=writable, copy_on_write=lazy)


@dataclass(frozen=True)
class Runner:
    """Runs an `Operator` in the worker. It must use the same names for functions and arguments."""

    functions: Mapping[str, Spellings]
    arguments: Sequence[str]
    differentiable: Sequence[str] = ()
    has_meta_kernels: bool = False
    """If set, a missing meta kernel is a failure. Otherwise the modes that need one are skipped."""
    replaceable: Mapping[str, str] = field(default_factory=dict)
    """For each function that a user's own can replace: its name in `Host.implementations`."""

    def __call__(self, call: Call, host: Host) -> Observation:
        if not host.implementations:
            return self._run(call, host)

        def run(call: Call, host: Host) -> Observation:
            functions = {
                function: {"function": implementations.callee(host.implementations[name], call)}
                for function, name in zip(call["functions"], names, strict=True)
            }
            return replace(self, functions=functions)._run(call, host)

        names = [self.replaceable[function] for function in call["functions"]]
        return implementations.observe(run, call, host, names, _optional_part(call))

    def _run(self, call: Call, host: Host) -> Observation:
        if "spell" in call:
            return {"name": _public_name(self.functions[call["spell"]][_spelling(call["form"])])}
        if call.get("mode") != "autocast":  # autocast must work even if the operator lacks a 16-bit kernel
            host.need(call["dtype"])
        if "tiles" in call:
            return self._overlapping(call, host) if "shares" in call else self._tiled(call, host)
        names = [name for name in (*self.arguments, "upstream") if name in call]
        inputs = {name: place(call, name, call[name], host) for name in names}
        if "attempt" in call:
            return self._attempt(call, host, inputs)
        if "again_in" in call:
            host.need("second derivatives")
            return self._second_derivatives(call, inputs)
        return self._in_mode(call, host, inputs) if "mode" in call else self._values(call, host, inputs)

    def apply(
        self, function: str, form: str, arguments: Sequence[torch.Tensor], out: torch.Tensor | None = None
    ) -> torch.Tensor:
        callee = self.functions[function][_spelling(form)]
        return callee(*arguments, out=out) if "out" in form else callee(*arguments)

    def _overwritten_argument(self, form: str) -> str | None:
        if form == "in_place":
            return self.arguments[0]
        return form.partition("out_is_")[2] or None

    def _attempt(self, call: Call, host: Host, inputs: dict[str, Placed]) -> Observation:
        def attempt(*tensors: torch.Tensor) -> torch.Tensor:
            named = dict(zip(self.arguments, tensors, strict=True))
            apply = partial(self.apply, call["functions"][0])
            return attempts(apply, named, self.differentiable, bool(host.implementations))[call["attempt"]]()

        tensors = [inputs[name].tensor for name in self.arguments]
        seen = outcome(partial(attempt, *tensors), host) | side_effects(side_effects_on(inputs), host)
        if "mode" in call:
            seen["traced outcome"] = traced_outcome(attempt, tensors, call, host)
        return seen

    def _by_quantity(self, function: str, results: Tensors) -> Observation:
        """Returns the result and the gradients, and their dtypes, under their quantities' names."""
        quantities = [function, *(f"d{function}/d{name}" for name in self.differentiable)]
        seen: Observation = dict(zip(quantities, results, strict=False))
        return seen | {f"type of {name}": str(one.dtype).removeprefix("torch.") for name, one in seen.items()}

    def _in_mode(self, call: Call, host: Host, inputs: dict[str, Placed]) -> Observation:
        """Runs the call in its mode.

        Most modes need a pure function, so the program writes only to copies.
        """
        (function,), form, dtype = call["functions"], call.get("form", "function"), type_of(call, "out")
        name = self._overwritten_argument(form)
        written = self.arguments.index(name) if name else None
        callee = self.functions[function][_spelling(form)]

        def apply(*tensors: torch.Tensor) -> torch.Tensor:
            given = [contiguous_copy(one) if at == written else one for at, one in enumerate(tensors)]
            if "out" not in form:
                return callee(*given)
            shape = torch.broadcast_tensors(*given)[0].shape
            out = given[0].new_empty(shape, dtype=dtype) if written is None else given[written]
            return callee(*given, out=out)

        def resize(tensors: Tensors) -> Tensors:
            return [one.repeat([2 if size > 1 else 1 for size in one.shape]) for one in tensors]

        tensors, upstream = [inputs[name].tensor for name in self.arguments], inputs.get("upstream")
        needing_grad = [self.arguments.index(name) for name in self.differentiable]
        program = Program(
            repr((function, form, dtype)),
            apply,
            tensors,
            upstream.tensor if upstream else None,
            needing_grad,
            resize,
            self.has_meta_kernels,
            bool(host.implementations),
        )
        results, seen = run_in_mode(program, call, host, inputs)
        return self._by_quantity(function, results) | seen

    def _second_derivatives(self, call: Call, inputs: dict[str, Placed]) -> Observation:
        """Differentiates by the last differentiable argument, and then by the one named in `again_in`."""
        (function,), first, second = call["functions"], self.differentiable[-1], call["again_in"]
        leaves = {
            name: inputs[name].tensor.detach().requires_grad_(name in (first, second))
            for name in self.arguments
        }
        result = self.apply(function, "function", [*leaves.values()])
        (slope,) = gradients(result, [leaves[first]], inputs["upstream"].tensor, create_graph=True)
        return {
            f"d2{function}/d{first}d{second}": gradients(slope, [leaves[second]], torch.ones_like(slope))[0]
        }

    def _overlapping(self, call: Call, host: Host) -> Observation:
        """Like `_tiled`, but `out` lies in the buffer of the argument named in `shares`."""
        host.need("overlapping out")
        (function,), shared, in_buffer = call["functions"], call["shares"], call["in_buffer"]
        tile = {name: call[name].to(host.torch_device, type_of(call, name)) for name in self.arguments}
        tensors = {name: one.repeat(call["tiles"], 1) for name, one in tile.items()}
        shape = tensors[shared].shape
        ends = (
            one["offset"] + one["strides"][0] * shape[0] + one["strides"][1] * shape[1] for one in in_buffer
        )
        buffer = tile[shared].new_full([max(ends)], torch.nan)
        source, out = (buffer.as_strided(shape, one["strides"], one["offset"]) for one in in_buffer)
        tensors[shared] = source.copy_(tensors[shared])
        seen = outcome(lambda: self.apply(function, "out", [*tensors.values()], out), host)
        if seen.pop("result", None) is not None:
            seen[function] = torch.stack([out.amin(0), out.amax(0)])
        return seen

    def _values(self, call: Call, host: Host, inputs: dict[str, Placed]) -> Observation:
        effects: list[SideEffect] = []
        seen: Observation = {}
        again = bool(call.get("repeat"))
        for function in call["functions"]:
            compute = partial(self._compute, call, host, function, inputs, effects)
            results, others, differences = repeated_on(host, compute, again)
            effects += differences
            for circumstance, other in others.items():
                runs = seen.setdefault("other runs", {})
                runs[circumstance] = runs.get(circumstance, {}) | self._by_quantity(function, other)
            named = self._by_quantity(function, results)
            seen |= named
            for name, result in zip(named, results, strict=False):
                if result.device != torch.device(host.torch_device):
                    effects.append(SideEffect(f"{name} is on {result.device}", name, "wrong_device"))
        return seen | side_effects(effects + side_effects_on(inputs), host, again)

    def _compute(
        self, call: Call, host: Host, function: str, inputs: dict[str, Placed], effects: list[SideEffect]
    ) -> list[torch.Tensor]:
        """Returns the result, then any gradients. Side effects on `out` are appended to `effects`."""
        form, written, out = call.get("form", "function"), {}, None
        tensors = {name: inputs[name].tensor for name in self.arguments}
        needing_grad = self.differentiable if "upstream" in call else ()
        leaves = {name: tensors[name].detach().requires_grad_() for name in needing_grad}
        tensors |= leaves
        if name := self._overwritten_argument(form):
            written[name] = place(call, name, call[name], host, writable=True)
            out = written[name].tensor
            if name in leaves:  # autograd lets no leaf be overwritten
                out = out.detach().copy_(leaves[name])
            tensors[name] = out
        elif form == "out_resized":
            out = torch.empty(0, dtype=type_of(call, "out"), device=host.torch_device)
        elif "out" in form:
            shape = torch.broadcast_tensors(*(call[name] for name in self.arguments))[0].shape
            written["out"] = place(call, "out", torch.full(shape, _UNWRITTEN), host, writable=True)
            out = written["out"].tensor
        result = self.apply(function, form, [*tensors.values()], out)
        found = gradients(result, [*leaves.values()], inputs["upstream"].tensor) if leaves else ()
        effects += side_effects_on(written)
        if out is not None and result is not out:
            if host.implementations and (out == _UNWRITTEN).all():
                raise NotImplementedError("it ignores that argument")
            sentence = "the result is not the tensor that it was to be written to"
            effects.append(SideEffect(sentence, kind="out_not_returned"))
        return [result, *found]

    def _tiled(self, call: Call, host: Host) -> Observation:
        """Repeats the points `tiles` times, and returns only each point's least and greatest result."""
        tile = [call[name].to(host.torch_device, type_of(call, name)) for name in self.arguments]
        arguments, seen = [one.repeat(call["tiles"], 1) for one in tile], {}
        for function in call["functions"]:
            result = self.apply(function, "function", arguments)
            seen[function] = torch.stack([result.amin(0), result.amax(0)])
            result.fill_(torch.nan)  # Whatever gets this memory next must not find a right answer in it.
            del result
        return seen


def run_kernel(call: Call, host: Host) -> Observation:
    """Runs the kernel of an operator in one file."""
    ((name, kernel),) = host.implementations.items()
    settings = kernel["settings"]
    runner = Runner(
        {}, settings["arguments"], settings["differentiable"], replaceable={settings["result"]: name}
    )
    return runner(call, host)
