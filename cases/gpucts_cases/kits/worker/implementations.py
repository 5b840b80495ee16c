"""Calls a user's own function in place of torch's, and tells what it declines from what it gets wrong."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from gpucts.host import Call, Host, Implementation, Observation, Unsupported
from gpucts.worker.implementations import load

_LONGEST_REASON = 160
_NO_DERIVATIVE = re.compile(
    r"no autograd formula was registered|derivative for .* is not implemented|not have been used in the graph"
)
_OPTIONAL_KEYS = ("mode", "variant", "form", "again_in", "attempt", "feature")
"""The keys with which a call asks for more than a plain result and gradient."""


class Declined(Exception):
    """The user's function does not take this input. The message is the reason that the report shows."""


def callee(implementation: Implementation, call: Call) -> Callable[..., torch.Tensor]:
    """Returns the function to call. A mode gets the user's own, since it may trace every line."""
    function = load(implementation)
    return function if "mode" in call else partial(_call, function, implementation["label"])


def _call(function: Callable[..., Any], label: str, *arguments: Any, **options: Any) -> torch.Tensor:
    needs_grad = any(isinstance(one, torch.Tensor) and one.requires_grad for one in arguments)
    try:
        result = function(*arguments, **options)
    except Exception as error:
        if needs_grad:  # raises if the gradient is not the cause
            detached = (one.detach() if isinstance(one, torch.Tensor) else one for one in arguments)
            _call(function, label, *detached, **options)
            raise Declined(f"{label} has no gradient: {_reason(error)}") from error
        if isinstance(error, NotImplementedError):
            raise Declined(f"{label} declined: {_reason(error)}") from error
        if isinstance(error, TypeError) and (misfit := _misfit(function, arguments, options)):
            raise Declined(f"{label} lacks part of torch's signature: {misfit}") from error
        raise
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"{label} returned a {type(result).__name__}, not a tensor")
    if needs_grad and not result.requires_grad:
        raise Declined(f"{label} has no gradient: its result does not require grad")
    return result


def _misfit(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> str:
    """Returns why the function's signature rejects these arguments, if it does."""
    with suppress(ValueError):  # a built-in function has no signature
        try:
            inspect.signature(function, follow_wrapped=False).bind(*arguments, **options)
        except TypeError as error:
            return str(error)
    return ""


def _reason(error: BaseException) -> str:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if not (text := _one_line(str(error))):
        return f"{type(error).__name__} in line {line} of {os.path.basename(frame.f_code.co_filename)}"
    if str(error) not in frame.f_code.co_consts:  # a formatted message would give each size its own count
        text = re.sub(r"\b\d+\b(?!-)", "N", text)
    return text if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {text}"


def _one_line(message: str) -> str:
    """Returns the first line without shapes and addresses, so that like reasons add up."""
    line = message.strip().partition("\n")[0]
    return re.sub(r"\[[\d, ]+\]|\(\d+,[\d, ]*\)|0x[0-9a-f]+", "...", line)[:_LONGEST_REASON]


def observe(
    run: Callable[[Call, Host], Observation],
    call: Call,
    host: Host,
    names: Sequence[str],
    optional: str = "",
    may_refuse: str = "",
) -> Observation:
    """Runs a call of the user's functions with these names.

    `optional` describes what the call asks for beyond a plain result and gradient, such as its mode. If the
    functions cannot do that, the call is not run. `may_refuse` describes an input that they may decline with
    any exception.
    """
    label = " and ".join(host.implementations[name]["label"] for name in names)
    if host.backend != "cpu":
        torch.cuda.set_device(host.index)
    try:
        seen = run({key: call[key] for key in call if key not in _OPTIONAL_KEYS}, host)
    except Unsupported:
        raise
    except Exception as error:
        _raise_if_device_failed(error, host)
        if isinstance(error, Declined):
            return {"declined": str(error)}
        if "upstream" in call and (
            isinstance(error, NotImplementedError) or _NO_DERIVATIVE.search(str(error))
        ):
            return {"declined": f"{label} has no gradient: {_reason(error)}"}
        if may_refuse:
            return {"declined": f"{label} does not take {may_refuse}"}
        raise
    if optional:
        seen = _run_optional(run, call, host, f"{label} cannot run {optional}")
    return seen | {"implementations": list(names)}


def _run_optional(
    run: Callable[[Call, Host], Observation], call: Call, host: Host, cannot: str
) -> Observation:
    try:
        seen = run(call, host)
    except Unsupported:
        raise
    except Exception as error:
        if call.get("mode") == "graph":  # the capture may still be open
            host.retire()
        _raise_if_device_failed(error, host)
        raise Unsupported(
            str(error) if isinstance(error, Declined) else f"{cannot}: {_reason(error)}"
        ) from error
    if refusal := seen.get("refusal") or seen.get("message"):
        raise Unsupported(f"{cannot}: {_one_line(refusal)}")
    if seen.get("fell back") or seen.get("graph skipped"):
        raise Unsupported(f"{cannot}: torch falls back to eager")
    return seen


def _raise_if_device_failed(error: Exception, host: Host) -> None:
    """An exception that comes from a full or faulted GPU is no way to decline."""
    if "out of memory" in str(error):
        raise error
    if host.backend != "cpu":
        torch.cuda.synchronize(host.index)
