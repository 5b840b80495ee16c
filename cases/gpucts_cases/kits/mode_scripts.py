"""The lines with which a short script runs the function `f` in each mode. They mirror worker/modes.py."""

from collections.abc import Sequence
from dataclasses import dataclass

FUNCTIONAL_GRADIENTS = ("grad", "jacrev")
"""In these modes no input requires grad, because torch.func computes the gradients."""
WITH_OWN_BACKWARD = (*FUNCTIONAL_GRADIENTS, "graph", "changed_input")
"""The lines of these modes include the backward pass."""

_COMPILE_OPTIONS = {
    "aot_eager": 'backend="aot_eager", dynamic=False',
    "dynamic": 'backend="aot_eager", dynamic=True',
    "inductor": "dynamic=False",
    "inductor_dynamic": "dynamic=True",
    "reduce_overhead": 'mode="reduce-overhead", dynamic=False',
}
_OTHER_VALUES = "t.detach().contiguous() + int(t.is_floating_point())"
"""An expression for a valid input like `t`, with other values."""


@dataclass(frozen=True, kw_only=True)
class CallInMode:
    """A call of `f`. The last three fields are as in `scripts.Source`."""

    mode: str
    variant: int
    dtype: str
    on_cpu: bool
    inputs: Sequence[str]
    needing_grad: Sequence[str]
    resized_inputs: str

    @property
    def arguments(self) -> str:
        return ", ".join(self.inputs)

    @property
    def plain_line(self) -> str:
        return f"out = f({self.arguments})"


def lines(call: CallInMode) -> list[str]:
    """Returns the lines that set `out`."""
    if call.mode in _COMPILE_OPTIONS:
        return _compiled(call)
    match call.mode:
        case "export" | "export_dynamic":
            return _exported(call)
        case "vmap":
            return _vmapped(call)
        case "grad" | "jacrev":
            return _functional_gradient(call)
        case "changed_input":
            return _input_changed_before_backward(call)
        case "graph":
            return _captured(call)
        case "autocast":
            device_type = "cpu" if call.on_cpu else "cuda"
            dtype = "float16" if call.dtype == "float16" and not call.on_cpu else "bfloat16"
            return [f'with torch.autocast("{device_type}", torch.{dtype}): {call.plain_line}']
        case "inference":
            return [f"with torch.inference_mode(): {call.plain_line}"]
        case "deterministic":
            return ["torch.use_deterministic_algorithms(True)", call.plain_line]
    return [call.plain_line]


def _compiled(call: CallInMode) -> list[str]:
    warm_up = []
    if call.mode in ("dynamic", "inductor_dynamic"):
        warm_up = [f"f(*{call.resized_inputs})"]
    elif call.mode == "reduce_overhead":  # the third call is the first to replay the graph
        warm_up = [f"f({call.arguments})", f"f({call.arguments})"]
    return [f"f = torch.compile(f, fullgraph=True, {_COMPILE_OPTIONS[call.mode]})", *warm_up, call.plain_line]


def _exported(call: CallInMode) -> list[str]:
    examples, options = f"[{call.arguments}]", ""
    if call.mode == "export_dynamic":
        examples = call.resized_inputs
        dimensions = "{n: torch.export.Dim.AUTO for n, size in enumerate(t.shape) if size > 1}"
        options = f", dynamic_shapes=tuple({dimensions} for t in examples)"
    return [
        "class Model(torch.nn.Module):",
        f"    def forward(self, {call.arguments}): return f({call.arguments})",
        f"examples = tuple(({_OTHER_VALUES}).requires_grad_(t.requires_grad) for t in {examples})",
        f"out = torch.export.export(Model(), examples{options}).module()({call.arguments})",
    ]


def _vmapped(call: CallInMode) -> list[str]:
    member = call.variant % 3
    axis = -(call.variant // 3 % 2)
    unbatched = call.variant // 6 % len(call.inputs)
    in_dims: list[int | None] = []
    arguments = []
    for position, name in enumerate(call.inputs):
        if position > 0 and position == unbatched and name not in call.needing_grad:
            in_dims.append(None)
            arguments.append(name)
        else:
            in_dims.append(axis)
            arguments.append(f"batch({name})")
    return [
        f"batch = lambda t: torch.stack([t if n == {member} else {_OTHER_VALUES} for n in range(3)], {axis})",
        f"out = torch.vmap(f, {tuple(in_dims)})({', '.join(arguments)})[{member}]",
    ]


def _functional_gradient(call: CallInMode) -> list[str]:
    loss, row = f"((out := f({call.arguments})) * upstream).sum()", ""
    if call.mode == "jacrev":  # row 1 of this Jacobian is the gradient itself
        loss += " * torch.tensor([2, 1, -1], device=upstream.device)"
        row = "[1]"
    argnums = tuple(call.inputs.index(name) for name in call.needing_grad)
    return [
        f"loss = lambda {call.arguments}: ({loss}, out)",
        f"found, out = torch.func.{call.mode}(loss, {argnums}, has_aux=True)({call.arguments})",
        *(f"{name}.grad = found[{n}]{row}" for n, name in enumerate(call.needing_grad)),
    ]


def _input_changed_before_backward(call: CallInMode) -> list[str]:
    way, changed = divmod(call.variant, len(call.inputs))
    arguments = list(call.inputs)
    arguments[changed] = "copy"
    alias = ["copy", "copy.view(-1)", "copy.detach()"][way % 3]
    return [
        f"copy = {call.inputs[changed]}.clone(memory_format=torch.contiguous_format)",
        f"out = f({', '.join(arguments)})",
        f"with torch.no_grad(): {alias}.zero_()",
        "try: out.backward(upstream)",
        'except RuntimeError as error: sys.exit("inplace" not in str(error))',
    ]


def _captured(call: CallInMode) -> list[str]:
    body = ["    out = f(*static)"]
    if call.needing_grad:
        targets = ", ".join(f"{name}.grad" for name in call.needing_grad)
        leaves = "[t for t in static if t.requires_grad]"
        body.append(f"    ({targets},) = torch.autograd.grad(out, {leaves}, upstream)")
    return [
        f"static = [({_OTHER_VALUES}).requires_grad_(t.requires_grad) for t in [{call.arguments}]]",
        "f(*static)",
        "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):",
        *body,
        f"for target, t in zip(static, [{call.arguments}]): target.detach().copy_(t.detach())",
        "graph.replay()",
    ]
