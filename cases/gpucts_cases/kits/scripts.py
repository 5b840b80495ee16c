"""What the short scripts of all operators share: laying tensors out, and each mode in a few lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpucts.listing import Listing, NoListing
from gpucts.subsystem import Array
from gpucts_cases import layouts

_COMPILE_OPTIONS = {
    "aot_eager": 'backend="aot_eager", dynamic=False',
    "dynamic": 'backend="aot_eager", dynamic=True',
    "inductor": "dynamic=False",
    "inductor_dynamic": "dynamic=True",
    "reduce_overhead": 'mode="reduce-overhead", dynamic=False',
}
_DENSE = ".clone(memory_format=torch.contiguous_format)"
_DECOY = "t.detach().contiguous() + int(t.is_floating_point())"


def laid_out(
    listing: Listing,
    values: Array,
    dtype: str,
    layout: layouts.Layout,
    margin: int = 0,
    device: str | None = None,
) -> str:
    """An expression. As in the suite, the tensor lies among NaNs or zeros: `margin` of them on each side."""
    listing.alone = False
    if not (layout or margin) or not values.size:
        return listing.tensor(values, dtype, device)
    strides, start = layouts.strides_of(values.shape, layout), margin + (layout["offset"] if layout else 0)
    stored = values[tuple(slice(None) if stride else slice(1) for stride in strides)] if strides else values
    size = start + margin + 1 + sum((n - 1) * step for n, step in zip(values.shape, strides, strict=True))
    on = "" if (device or listing.host.backend) == "cpu" else ', device="cuda"'
    buffer = f"torch.full(({size},), {'nan' if 'float' in dtype else 0}, dtype=torch.{dtype}{on})"
    view = f"{buffer}.as_strided({stored.shape}, {tuple(strides)}, {start})"
    expanded = f".expand({values.shape})" * (stored.shape != values.shape)
    return f"{view}.copy_({listing.tensor(stored, dtype, 'cpu')}){expanded}"


@dataclass(frozen=True)
class Source:
    """One call of an operator, in words."""

    tensors: Mapping[str, str]
    """The expression for each input and, if gradients are wanted, for "upstream"."""
    expression: str
    results: Mapping[str, str]
    """For each quantity: "out", or the input whose gradient it is."""
    grown: str
    """The inputs in other sizes, as for `Program.grown`."""

    @property
    def names(self) -> list[str]:
        return [name for name in self.tensors if name not in ("upstream", "target")]

    @property
    def varied(self) -> list[str]:
        return [name for name in self.results.values() if name != "out"] * ("upstream" in self.tensors)


def write(listing: Listing, source: Source) -> None:
    """The inputs, the call in its mode, and the assertion."""
    mismatch, mode = listing.mismatch, listing.call.get("mode")
    quantity, befallen = mismatch.quantity, mismatch.message.removeprefix("side effects: ").split()[0]
    lazy = "copy-on-write" in mismatch.message and quantity == "side effects"
    for name, tensor in source.tensors.items():
        tensor = f"torch._lazy_clone({tensor})" if lazy and name == befallen else tensor
        wanted = name in source.varied and mode not in ("grad", "jacrev")
        listing.add(f"{name} = {tensor}{'.requires_grad_()' * wanted}")
    modified = quantity == "side effects" and mismatch.message.endswith("was modified")
    listing.add(*[f"before = {befallen}.detach().clone()"] * modified)
    listing.add(*[f"f = lambda {', '.join(source.names)}: {source.expression}"] * bool(mode))
    if quantity.startswith("traced"):
        return _write_traced(listing, source)
    lines = _in_mode(listing, source) if mode else [f"out = {source.expression}"]
    lines += ["out.backward(upstream)"] * bool(
        source.varied and mode not in ("grad", "jacrev", "graph", "changed_input")
    )
    if quantity == "outcome":
        return listing.add("with unittest.TestCase().assertRaises(Exception):", *_indented(lines))
    if quantity == "capture":  # a clean refusal would do
        lines = ["try:", *_indented(lines), "except RuntimeError as error:"]
        lines.append('    assert "stream is capturing" not in f"{error} {error.__context__}", error')
    listing.add(*lines)
    if lazy:
        listing.add(f"assert torch._C._is_cow_tensor({befallen})")
    elif modified:
        listing.add(
            f"torch.testing.assert_close({befallen}.detach(), before, rtol=0, atol=0, equal_nan=True)"
        )
    elif listing.kind == "wrong" and quantity != "capture":
        _assert_result(listing, source)
    return None


def _assert_result(listing: Listing, source: Source) -> None:
    aspect, _, quantity = listing.mismatch.quantity.rpartition(" of ")
    if (name := source.results.get(quantity.removeprefix("summed "))) is None:
        raise NoListing
    result = "out" if name == "out" else f"{name}.grad"
    right = (listing.mismatch.still_wrong or "").removeprefix("got != ")
    if aspect == "shape":
        listing.add(f"assert {result}.shape == {right}, {result}.shape")
    elif aspect == "type":
        listing.add(f"assert {result}.dtype == torch.{right.strip(chr(39))}, {result}.dtype")
    else:
        listing.assert_allowed(result)


def _write_traced(listing: Listing, source: Source) -> None:
    inputs, aspect = f"[{', '.join(source.names)}]", listing.mismatch.quantity.removeprefix("traced ")
    if listing.call["mode"] == "meta":
        like, contexts = 'torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")', []
        traced = f"f(*(inputs := [{like}.requires_grad_(t.requires_grad) for t in {inputs}]))"
    else:
        contexts = ["torch._subclasses.FakeTensorMode() as fake"]
        traced = f"f(*(inputs := [fake.from_tensor(t) for t in {inputs}]))"
    lines, eager = [f"traced = {traced}"], f"f(*{inputs})"
    if aspect == "outcome":
        if "'an exception', expected" in listing.mismatch.message:
            raise NoListing
        contexts.append("unittest.TestCase().assertRaises(Exception)")
    elif listing.mismatch.at[1]:
        place = source.names.index(name := source.varied[int(listing.mismatch.at[1]) - 1])
        lines.append(f"(traced,) = torch.autograd.grad(traced, inputs[{place}], torch.empty_like(traced))")
        eager = f"torch.autograd.grad({eager}, {name}, upstream)[0]"
    listing.add(*([f"with {', '.join(contexts)}:", *_indented(lines)] if contexts else lines))
    if isinstance(listing.mismatch.got, str) and aspect == "shape":
        listing.raises = listing.mismatch.got.partition(":")[0]
    if aspect != "outcome":
        of = "stride()" if aspect == "strides" else aspect
        listing.add(f"assert traced.{of} == {eager}.{of}, traced.{of}")


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _in_mode(listing: Listing, source: Source) -> list[str]:
    """Lines that leave `out`, as worker/modes.py would."""
    call, names, varied = listing.call, source.names, source.varied
    mode, variant, arguments = call["mode"], call.get("variant", 0), ", ".join(names)
    plain = f"out = f({arguments})"
    if mode in _COMPILE_OPTIONS:
        earlier = (
            [f"f(*{source.grown})"]
            if "dynamic" in mode
            else [f"f({arguments})"] * 2 * (mode == "reduce_overhead")
        )
        return [f"f = torch.compile(f, fullgraph=True, {_COMPILE_OPTIONS[mode]})", *earlier, plain]
    if mode.startswith("export"):
        free = "({n: torch.export.Dim.AUTO for n, size in enumerate(t.shape) if size > 1} for t in examples)"
        examples, dynamic = (
            (source.grown, f", dynamic_shapes=tuple{free}") if "dynamic" in mode else (f"[{arguments}]", "")
        )
        return [
            "class Model(torch.nn.Module):",
            f"    def forward(self, {arguments}): return f({arguments})",
            f"examples = tuple(({_DECOY}).requires_grad_(t.requires_grad) for t in {examples})",
            f"out = torch.export.export(Model(), examples{dynamic}).module()({arguments})",
        ]
    if mode == "vmap":
        member, axis, shared = variant % 3, -(variant // 3 % 2), variant // 6 % len(names)
        axes = [None if at and at == shared and name not in varied else axis for at, name in enumerate(names)]
        given = ", ".join(
            name if along is None else f"batch({name})" for name, along in zip(names, axes, strict=True)
        )
        batch = f"batch = lambda t: torch.stack([t if n == {member} else {_DECOY} for n in range(3)], {axis})"
        return [batch, f"out = torch.vmap(f, {(*axes,)})({given})[{member}]"]
    if mode in ("grad", "jacrev"):
        rows = " * torch.tensor([2, 1, -1], device=upstream.device)" * (mode == "jacrev")
        loss = f"loss = lambda {arguments}: (((out := f({arguments})) * upstream).sum(){rows}, out)"
        found = (
            f"found, out = torch.func.{mode}(loss, {(*map(names.index, varied),)}, has_aux=True)({arguments})"
        )
        return [
            loss,
            found,
            *(f"{name}.grad = found[{n}]{'[1]' * bool(rows)}" for n, name in enumerate(varied)),
        ]
    if mode == "changed_input":
        way, changed = divmod(variant, len(names))
        given = ", ".join("copy" if at == changed else name for at, name in enumerate(names))
        return [
            f"copy = {names[changed]}{_DENSE}",
            f"out = f({given})",
            f"with torch.no_grad(): copy{['', '.view(-1)', '.detach()'][way % 3]}.zero_()",
            "try: out.backward(upstream)",
            'except RuntimeError as error: sys.exit("inplace" not in str(error))',
        ]
    if mode == "graph":
        gradients = "torch.autograd.grad(out, [t for t in static if t.requires_grad], upstream)"
        return [
            f"static = [({_DECOY}).requires_grad_(t.requires_grad) for t in [{arguments}]]",
            "f(*static)",
            "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):",
            "    out = f(*static)",
            *[f"    ({', '.join(f'{v}.grad' for v in varied)},) = {gradients}"] * bool(varied),
            f"for target, t in zip(static, [{arguments}]): target.detach().copy_(t.detach())",
            "graph.replay()",
        ]
    kind = "cpu" if listing.host.backend == "cpu" else "cuda"
    narrow = "float16" if call["dtype"] == "float16" and kind == "cuda" else "bfloat16"
    return {
        "autocast": [f'with torch.autocast("{kind}", torch.{narrow}): {plain}'],
        "inference": [f"with torch.inference_mode(): {plain}"],
        "deterministic": ["torch.use_deterministic_algorithms(True)", plain],
    }.get(mode, [plain])
