"""Writes the parts of a short script that all operators share: the inputs, the mode and the assertion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpucts.listing import Listing, NoListing
from gpucts.subsystem import Array
from gpucts_cases import layouts
from gpucts_cases.kits import mode_scripts
from gpucts_cases.kits import operator_problems as problems

_MUST_RAISE = "unittest.TestCase().assertRaises(Exception)"
_METADATA_ATTRIBUTES = {"traced shape": "shape", "traced dtype": "dtype", "traced strides": "stride()"}


def tensor_in_layout(
    listing: Listing,
    values: Array,
    dtype: str,
    layout: layouts.Layout,
    margin: int = 0,
    device: str | None = None,
) -> str:
    """Returns an expression for a tensor that holds `values` in `layout`.

    As in the suite, the tensor is surrounded by NaNs or zeros. There are `margin` of them on each side.
    """
    listing.alone = False
    if not (layout or margin) or not values.size:
        return listing.tensor(values, dtype, device)
    strides = layouts.strides_of(values.shape, layout)
    start = margin + (layout["offset"] if layout else 0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    # An axis of stride 0 is stored once, and expanded afterwards.
    stored = values[tuple(slice(None) if stride else slice(1) for stride in strides)] if strides else values
    sentinel = "nan" if "float" in dtype else "0"
    on_device = "" if (device or listing.host.backend) == "cpu" else ', device="cuda"'
    expression = f"torch.full(({start + span + margin},), {sentinel}, dtype=torch.{dtype}{on_device})"
    expression += f".as_strided({stored.shape}, {tuple(strides)}, {start})"
    expression += f".copy_({listing.tensor(stored, dtype, 'cpu')})"
    if stored.shape != values.shape:
        expression += f".expand({values.shape})"
    return expression


@dataclass(frozen=True)
class Result:
    """The output or a gradient, with the shape and dtype that it should have."""

    shape: tuple[int, ...]
    dtype: str
    gradient_of: str | None = None
    """The name of an input, or None for the output."""

    @property
    def expression(self) -> str:
        return f"{self.gradient_of}.grad" if self.gradient_of else "out"


@dataclass(frozen=True)
class Source:
    """One call of an operator, as Python source."""

    tensors: Mapping[str, str]
    """The expression for each input and, if gradients are wanted, for "upstream"."""
    expression: str
    """The call itself."""
    results: Mapping[str, Result]
    """The results, by the name of their quantity."""
    resized_inputs: str
    """An expression for a list of valid inputs of other sizes, as from `Program.resize`."""

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.tensors if name not in ("upstream", "target")]

    @property
    def needing_grad(self) -> list[str]:
        """The inputs whose gradients are wanted."""
        if "upstream" not in self.tensors:
            return []
        return [result.gradient_of for result in self.results.values() if result.gradient_of]


def write(listing: Listing, source: Source) -> None:
    """Writes the whole script: the inputs, the call in its mode, and the assertion that fails."""
    problem = listing.mismatch.problem
    if isinstance(problem, problems.LostCopyOnWrite) and not problem.tensor:  # offline, it may be unknown
        raise NoListing
    _write_inputs(listing, source)
    if isinstance(problem, problems.InputModified):
        listing.add(f"before = {problem.tensor}.detach().clone()")
    if "mode" in listing.call:
        listing.add(f"f = lambda {', '.join(source.inputs)}: {source.expression}")

    if isinstance(problem, problems.RejectedWithoutData):
        raise NoListing
    if isinstance(problem, problems.AcceptedWithoutData):
        contexts, line = _call_without_data(listing, source)
        _write_within(listing, [*contexts, _MUST_RAISE], [line])
    elif isinstance(problem, problems.WrongMetadata):
        _write_metadata_check(listing, source, problem)
    elif listing.mismatch.quantity == "outcome" or (listing.offline and not source.results):
        _write_within(listing, [_MUST_RAISE], _call_lines(listing, source))
    elif listing.mismatch.quantity == "capture":
        # The operator may decline to be captured, with an error of its own.
        listing.add("try:", *_indented(_call_lines(listing, source)), "except RuntimeError as error:")
        listing.add('    assert "stream is capturing" not in f"{error} {error.__context__}", error')
    else:
        listing.add(*_call_lines(listing, source))
        _write_assertion(listing, source)


def _write_inputs(listing: Listing, source: Source) -> None:
    problem = listing.mismatch.problem
    for name, expression in source.tensors.items():
        if isinstance(problem, problems.LostCopyOnWrite) and problem.tensor == name:
            expression = f"torch._lazy_clone({expression})"
        if name in source.needing_grad and listing.call.get("mode") not in mode_scripts.FUNCTIONAL_GRADIENTS:
            expression += ".requires_grad_()"
        listing.add(f"{name} = {expression}")


def _call_lines(listing: Listing, source: Source) -> list[str]:
    """Returns lines that set `out`, and `.grad` of each input that needs a gradient."""
    mode = listing.call.get("mode")
    if mode:
        call = mode_scripts.CallInMode(
            mode=mode,
            variant=listing.call.get("variant", 0),
            dtype=listing.call["dtype"],
            on_cpu=listing.host.backend == "cpu",
            inputs=source.inputs,
            needing_grad=source.needing_grad,
            resized_inputs=source.resized_inputs,
        )
        lines = mode_scripts.lines(call)
    else:
        lines = [f"out = {source.expression}"]
    if source.needing_grad and mode not in mode_scripts.WITH_OWN_BACKWARD:
        lines.append("out.backward(upstream)")
    return lines


def _write_assertion(listing: Listing, source: Source) -> None:
    problem = listing.mismatch.problem
    if isinstance(problem, problems.LostCopyOnWrite):
        listing.add(f"assert torch._C._is_cow_tensor({problem.tensor})")
    elif isinstance(problem, problems.InputModified):
        listing.add(
            f"torch.testing.assert_close({problem.tensor}.detach(), before, rtol=0, atol=0, equal_nan=True)"
        )
    elif listing.kind == "wrong":  # an exception, a crash or a hang ends the script by itself
        _assert_result(listing, source)


def _assert_result(listing: Listing, source: Source) -> None:
    quantity = listing.mismatch.quantity
    for name, result in source.results.items():
        tensor = result.expression
        if quantity in (name, f"summed {name}"):
            listing.assert_allowed(tensor)
            return
        if quantity in (f"shape of {name}", f"shape of summed {name}"):
            listing.add(f"assert {tensor}.shape == {result.shape}, {tensor}.shape")
            return
        if quantity == f"type of {name}":
            listing.add(f"assert {tensor}.dtype == torch.{result.dtype}, {tensor}.dtype")
            return
    raise NoListing


def _call_without_data(listing: Listing, source: Source) -> tuple[list[str], str]:
    """Returns the context managers and the line that set `traced`, from meta or fake `inputs`."""
    if listing.call["mode"] == "meta":
        contexts = []
        converted = 'torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")'
        converted += ".requires_grad_(t.requires_grad)"
    else:
        contexts = ["torch._subclasses.FakeTensorMode() as fake"]
        converted = "fake.from_tensor(t)"
    return contexts, f"traced = f(*(inputs := [{converted} for t in [{', '.join(source.inputs)}]]))"


def _write_metadata_check(listing: Listing, source: Source, problem: problems.WrongMetadata) -> None:
    contexts, line = _call_without_data(listing, source)
    lines, eager = [line], f"f(*[{', '.join(source.inputs)}])"
    if problem.position:
        name = source.needing_grad[problem.position - 1]
        leaf = f"inputs[{source.inputs.index(name)}]"
        lines.append(f"(traced,) = torch.autograd.grad(traced, {leaf}, torch.empty_like(traced))")
        eager = f"torch.autograd.grad({eager}, {name}, upstream)[0]"
    _write_within(listing, contexts, lines)
    if isinstance(problem, problems.TracingRaised):
        listing.raises = problem.exception
    attribute = _METADATA_ATTRIBUTES[problem.quantity]
    listing.add(f"assert traced.{attribute} == {eager}.{attribute}, traced.{attribute}")


def _write_within(listing: Listing, contexts: Sequence[str], lines: Sequence[str]) -> None:
    if contexts:
        listing.add(f"with {', '.join(contexts)}:", *_indented(lines))
    else:
        listing.add(*lines)


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
