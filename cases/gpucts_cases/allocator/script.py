"""Calls as short scripts, about a line a step."""

import re
from typing import Any

from gpucts.listing import Listing, NoListing
from gpucts_cases.allocator.calls import environment_of
from gpucts_cases.allocator.worker.checkpoint_lines import OPENING, line_of
from gpucts_cases.allocator.worker.transfer_lines import THREADS, Lines, cards_of
from gpucts_cases.kits.segments import MODES, begin_script
from gpucts_reference.allocator import Model, Step
from gpucts_reference.allocator.transfers import right_readings

_BYTES = 'dtype=torch.uint8, device="cuda"'
_SEGMENTS = 'torch.cuda.memory._snapshot()["segments"]'
_SETTINGS = 'torch.cuda.memory._snapshot()["allocator_settings"]'
_HELPERS = {
    "on(": THREADS,
    "cap(": "cap = lambda n: torch.cuda.set_per_process_memory_fraction(n / torch.cuda.mem_get_info()[1])",
    "refuse(": """\
refused, callbacks = [], []
def refuse(name, nth, error, lasting):  # through torch's table of the driver's functions
    table = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10_cuda.so")._ZN3c104cuda9DriverAPI3getEv
    table.restype = ctypes.POINTER(word := ctypes.c_uint64)
    driver, entry, kind = ctypes.CDLL("libcuda.so.1"), word(), ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 5)
    driver.cuGetProcAddress(name.encode(), ctypes.byref(entry), 11030, word(0))
    addresses, calls = (entry.value, ctypes.cast(driver[name], ctypes.c_void_p).value), []
    slot = next(n for n in range(64) if table()[n] in addresses)
    def instead(*arguments, real=kind(table()[slot])):
        calls.append(name)
        if len(calls) < nth or (len(calls) > nth and not lasting): return real(*arguments)
        return refused.append(name) or error
    callbacks.append(kind(instead))
    table()[slot] = ctypes.cast(callbacks[-1], ctypes.c_void_p).value""",
    "refusable(": """\
@contextlib.contextmanager
def refusable():
    refused.clear()
    try: yield
    except RuntimeError:
        if not refused: raise""",
}


def _begin(listing: Listing) -> None:
    begin_script(listing, environment_of({"settings": MODES["classic"]} | listing.call))


def _within(contexts: list[str], statement: str) -> str:
    return f"with {', '.join(contexts)}: {statement}" if contexts else statement


def _on_stream(stream: int) -> list[str]:
    return [f"torch.cuda.stream(s{stream})"] * bool(stream)


class _Writer:
    """Blocks are b0, b1, …, and likewise pinned ones h, graphs g, pools p and streams s."""

    def __init__(self, bystander: str | None) -> None:
        """The `bystander` is the card that is current for empty_cache."""
        self.model, self.bystander = Model(), bystander
        self.lines: list[str] = []
        self.values: dict[int, int] = {}
        self.made: set[str] = set()
        self.guards: dict[str, str] = {}
        """The errors that a step may end in, since a cap or a refusal asks for them."""
        self.entered: dict[int, list[str]] = {0: [], 1: [], 2: []}
        self.capture: Step = {}

    def take(self, step: Step, guarded: bool = True) -> None:
        if not self.model.is_possible(step):
            return
        if step.get("current") or step.get("replaying"):
            raise NoListing
        if (
            step.get("pool") is not None
            and step["op"] not in ("new_pool", "drop_pool")
            and f"p{step['pool']}" not in self.made
        ):
            self.lines.append(f"{self._make('p', step['pool'])} = torch.cuda.MemPool()")
        guards = [*self.guards.values()] * (guarded and step["op"] in ("allocate", "empty_cache"))
        for line in self._lines(step, guards):
            self.lines.append(f"on({step['thread']}, {line!r})" if step.get("thread") else line)
        self.model.apply(step)

    def finish(self) -> None:
        if self.capture:
            self.take({"op": "end_capture", "thread": self.capture.get("thread", 0)})
        for thread, contexts in self.entered.items():
            for _ in [*contexts]:
                self.take({"op": "leave_pool", "thread": thread})
        names = sorted(self.made, key=lambda name: "bhgp".index(name[0]))
        self.lines += [f"{' = '.join(names)} = None"] * bool(names) + ["torch.cuda.empty_cache()"]

    def _make(self, letter: str, number: int) -> str:
        self.made.add(f"{letter}{number}")
        return f"{letter}{number}"

    def _lines(self, step: Step, guards: list[str]) -> list[str]:
        block, stream, value = f"b{step.get('block')}", step.get("stream", 0), self.model.number % 255 + 1
        match step["op"]:
            case "allocate" | "drop_graph" if step.get("raw") or step.get("reset"):
                raise NoListing
            case "allocate":
                self.values[step["block"]] = value
                pool = [f"torch.cuda.use_mem_pool(p{step['pool']})"] if step.get("pool") is not None else []
                made = f"{self._make('b', step['block'])} = torch.full([{step['size']}], {value}, {_BYTES})"
                return [_within(guards + _on_stream(stream) + pool, made)]
            case "write":
                self.values[step["block"]] = value
                return [
                    _within(_on_stream(self.model.blocks[step["block"]].stream), f"{block}.fill_({value})")
                ]
            case "read":
                return [f"{block}.cpu()"]
            case "free" | "record_stream":
                own = self.capture and self.capture.get("thread", 0) == step.get("thread", 0)
                line = f"{block} = None" if step["op"] == "free" else f"{block}.record_stream(s{stream})"
                return [_within(_on_stream(self.capture["streams"][0] if own else 0), line)]
            case "free_busy":
                return [
                    _within(
                        _on_stream(stream),
                        f"torch.cuda._sleep(10**8){f'; {block}.zero_()' * bool(self.bystander)}",
                    ),
                    f"{block}.record_stream(s{stream}); {block} = None",
                ]
            case "empty_cache" if step.get("host"):
                return ["torch._C._host_emptyCache()", *self._lines(step | {"host": False}, guards)]
            case "empty_cache" if self.bystander:
                elsewhere = f"torch.cuda.device({self.bystander})"
                return [_within([*guards, elsewhere], "torch.cuda.empty_cache()"), "torch.cuda.synchronize()"]
            case "empty_cache":
                return [_within(guards, "torch.cuda.empty_cache()")]
            case "pin":
                pinned = self._make("h", step["pinned"])
                return [f"{pinned} = torch.ones({step['size']}, dtype=torch.uint8, pin_memory=True)"]
            case "upload" | "unpin_busy":
                copied = _within(_on_stream(stream), f'h{step["pinned"]}[:8].to("cuda", non_blocking=True)')
                return [copied, *[f"h{step['pinned']} = None"] * (step["op"] == "unpin_busy")]
            case "unpin":
                return [f"h{step['pinned']} = None"]
        return self._of_process(step) or self._of_pools(step) or self._of_graphs(step)

    def _of_process(self, step: Step) -> list[str]:
        match step["op"]:
            case "cap":
                self.guards["cap"] = "contextlib.suppress(torch.cuda.OutOfMemoryError)"
                limit = (
                    f"torch.cuda.memory_reserved() + {step['spare']}"
                    if "spare" in step
                    else step.get("limit")
                )
                return [f"cap({limit})" if limit else "torch.cuda.set_per_process_memory_fraction(1.0)"]
            case "refuse":
                if not step.get("function", "").startswith("cuMem"):
                    raise NoListing
                self.guards["refuse"] = "refusable()"
                return [
                    "torch.cuda.synchronize(); refuse({function!r}, {nth}, {error}, {lasting})".format(**step)
                ]
            case "configure":
                options = ",".join(f"{name}:{value}" for name, value in step["settings"].items())
                return [f"torch.cuda.memory._set_allocator_settings({options!r})"]
            case "reset":
                return [f"torch.cuda.reset_{step['statistics']}_memory_stats()"]
            case "fork":
                dropped = "".join(f"{name} = None; " for name in sorted(self.made) if name[0] in "bh")
                ending = "sys.exit" if step.get("orderly") else "os._exit"
                return [
                    f"if not os.fork(): torch.cuda.empty_cache(); {dropped}{ending}(0)",
                    "status = os.wait()[1]",
                ]
        return []

    def _of_pools(self, step: Step) -> list[str]:
        entered, pool = self.entered[step.get("thread", 0)], f"p{step.get('pool')}"
        match step["op"]:
            case "new_pool":
                if step["kind"] == "pluggable":
                    raise NoListing
                options = "=True, ".join(
                    dict.fromkeys([step["kind"], *["no_split"] * step.get("no_split", False)])
                )
                return [f"{self._make('p', step['pool'])} = torch.cuda.MemPool({options}=True)"]
            case "enter_pool":
                entered.append(name := f"inside{self.model.number}")
                return [f"({name} := torch.cuda.use_mem_pool({pool})).__enter__()"]
            case "leave_pool":
                error = "KeyError, KeyError()" if step.get("raising") else "None, None"
                return [f"{entered[-1]}.__exit__({error}, None); {entered.pop()} = None"]
            case "drop_pool":
                self.made.discard(pool)
                graphs = [
                    f"g{name}"
                    for name, each in self.model.graphs.items()
                    if each.pool == self.model.pools[step["pool"]]
                ]
                return [f"{' = '.join([*graphs, pool])} = None"]
        return []

    def _of_graphs(self, step: Step) -> list[str]:
        pool = f"p{step['pool']}.id" if step.get("pool") is not None else None
        pool = f"g{step['pool_of']}.pool()" if "pool_of" in step else pool
        if step["op"] == "end_capture":
            graph, (first, *others), self.capture = f"g{self.capture['graph']}", self.capture["streams"], {}
            ending = f"{graph}.reset(); {graph} = None" if step.get("abandon") else f"{graph}.capture_end()"
            return [
                *(f"s{first}.wait_stream(s{other})" for other in others),
                _within(_on_stream(first), ending),
            ]
        graph = self._make("g", step["graph"])
        if step["op"] == "begin_capture":
            self.capture, (first, *others) = step, step["streams"]
            begun = f"({graph} := torch.cuda.CUDAGraph()).capture_begin({pool}, {step['mode']!r})"
            return [
                _within(_on_stream(first), begun),
                *(f"s{other}.wait_stream(s{first})" for other in others),
            ]
        if step["op"] != "capture":
            return [f"{graph}.replay()" if step["op"] == "replay" else f"{graph} = None"]
        block, stream = self._make("b", step["block"]), step["stream"]
        body = f"t = torch.ones({step['size'] + step['extra']}, {_BYTES}); "
        body += f"{block} = t[:{step['size']}].clone(); t = None"
        body += {"exception": "; raise RuntimeError", "synchronize": f"; s{stream}.synchronize()"}.get(
            step.get("failure", ""), ""
        )
        contexts = ["contextlib.suppress(RuntimeError)"] * bool(step.get("failure")) + _on_stream(stream)
        contexts.append(f"torch.cuda.graph({graph} := torch.cuda.CUDAGraph(), {pool}, s{stream})")
        return [_within(contexts, body), *[f"{graph} = {block} = None"] * bool(step.get("failure"))]


def _assertion(listing: Listing, writer: _Writer, step: Step) -> tuple[list[str], str]:
    """The lines that go before the failing step, and the condition that must hold after it."""
    quantity, message = listing.mismatch.quantity, listing.mismatch.message
    block = re.search(r"block (\d+)", message)
    statistic = 'torch.cuda.memory_stats()["{}.all.current"]'.format
    if quantity == "kept":
        less = "torch.cuda.memory_reserved() < before" if step else "torch.cuda.memory_reserved() == 0"
        return ["before = torch.cuda.memory_reserved()"] * bool(step), less
    if quantity == "reuse":
        return ["torch.cuda.synchronize()"], f"{statistic('active')} == {statistic('allocation')}"
    if quantity == "settings" and step.get("op") == "configure":
        name = re.findall(r": (\w+) is ", message)[0].removesuffix("_mb")
        if "does not name it" in message:
            return [f"before = {_SETTINGS}"], f'{_SETTINGS}["{name}"] == before["{name}"]'
    elif quantity == "settings":
        right = listing.call["settings"]["expandable_segments"]
        return [], f'all(s["is_expandable"] == {right} for s in {_SEGMENTS})'
    if quantity == "exit" and step.get("op") == "fork":
        return [], "status == 0"
    if "still capturing" in message:
        chosen = f"torch.cuda.set_stream(s{writer.capture['streams'][0]})"
        return [chosen], "not torch.cuda.is_current_stream_capturing()"
    if "too many in use" in message:
        pinned = 'torch.cuda.host_memory_stats()["{}_bytes.current"]'.format
        return ["torch.cuda.init()"], f"{pinned('active')} <= {pinned('allocated')}"
    if "left its pool" in message:
        pooled = f'{{s["address"] for s in {_SEGMENTS} if any(s["segment_pool_id"])}}'
        return [f"before = {pooled}"], f"before <= {pooled}"
    if "segment has pool" in message and block and step.get("pool") is not None:
        home = f's["address"] <= b{block[1]}.data_ptr() < s["address"] + s["total_size"]'
        return [], f'[s["segment_pool_id"] for s in {_SEGMENTS} if {home}] == [p{step["pool"]}.id]'
    if (
        quantity == "contents"
        and block
        and "pinned" not in message
        and not any("graph" in s for s in listing.call["steps"])
    ):
        return [], f"(torch.cuda.synchronize() or b{block[1]}.cpu() == {{values[{block[1]}]}}).all()"
    raise NoListing


def write_sequence(listing: Listing) -> None:
    _begin(listing)
    bystander = str(listing.host.peer) if listing.call.get("other_card") else None
    call, at, writer = listing.call, listing.mismatch.at, _Writer(bystander)
    failing: Any = at[1] if at[:1] == ("steps",) else len(call["steps"])
    if at[:1] == ("opening",) or call.get("exit") or call.get("crowded") or "variable" in call:
        raise NoListing
    if listing.host.backend == "rocm" and any("function" in step for step in call["steps"]):
        raise NoListing  # the helper knows only the table of a CUDA build
    for step in call["steps"][:failing]:
        writer.take(step)
    last, quantity = (*call["steps"], {})[failing], listing.mismatch.quantity
    if quantity in ("out of memory", "refusal"):
        listing.raises = "OutOfMemoryError" if quantity == "out of memory" else "RuntimeError"
        writer.take(last, guarded=quantity == "refusal")
    else:
        before, condition = _assertion(listing, writer, last) if listing.kind == "wrong" else ([], "")
        writer.lines += before
        writer.take(last) if last else writer.finish()
        condition = re.sub(r"\{values\[(\d+)\]\}", lambda name: str(writer.values[int(name[1])]), condition)
        writer.lines += [f"assert {condition}"] * bool(condition)
    _add(listing, writer.lines)


def _add(listing: Listing, lines: list[str]) -> None:
    code = "\n".join(lines)
    listing.add(*(helper for name, helper in _HELPERS.items() if re.search(rf"\b{re.escape(name)}", code)))
    for stream in sorted({*re.findall(r"\bs\d\b", code)}):
        listing.add(f"{stream} = torch.cuda.{'default_stream' if stream == 's0' else 'Stream'}()")
    listing.add(*lines)


def write_cycle(listing: Listing) -> None:
    _begin(listing)
    cycle, body = listing.call["cycle"], []
    for place, entry in enumerate(cycle):
        made = f"b{place} = torch.empty({entry['size']}, {_BYTES})"
        body.append(
            _within(
                _on_stream(entry["stream"]), made + f"; kept.append(b{place})" * (entry["span"] == "kept")
            )
        )
        body += [f"b{place}.record_stream(s{1 - entry['stream']})"] * entry["recorded"]
        ends = {
            at: min(at + each["span"], len(cycle) - 1)
            for at, each in enumerate(cycle)
            if each["span"] != "kept"
        }
        body += [f"del b{at}" for at in ends if ends[at] == place]
    if (allowed := listing.mismatch.allowed) is None:
        raise NoListing
    loop = [
        f"for _ in range({listing.mismatch.index[0] + 1}):",
        *(f"    {line}" for line in body),
        "    torch.cuda.synchronize()",
    ]
    _add(
        listing,
        ["kept = []", *loop, f"assert (got := torch.cuda.memory_reserved()) <= {int(allowed.high)}, got"],
    )


def write_transfers(listing: Listing) -> None:
    _begin(listing)
    listing.add(*Lines(steps := listing.call["steps"], cards_of(listing.host)).lines)
    if listing.kind == "wrong" and listing.mismatch.quantity != "contents":
        raise NoListing
    if listing.kind == "wrong":
        name, at = listing.mismatch.at
        right = right_readings(steps)[int(str(name).removeprefix("read"))][int(at)]
        listing.add(f"assert (got := {name}[{at}].item()) == {right}, got")


def write_checkpoints(listing: Listing) -> None:
    if listing.kind == "wrong":
        raise NoListing
    _begin(listing)
    listing.add(OPENING, *map(line_of, listing.call["steps"]), "live.clear()")


def write_first_use(listing: Listing) -> None:
    _begin(listing)
    word = listing.call["word"]
    listing.add(
        *(f"torch.cuda.{name}()" for name in listing.call["functions"]),
        "if os.fork(): sys.exit(os.wait()[1] != 0)",
        f'assert torch.tensor([{word}]).to("cuda").item() == {word}',
    )


def write_snapshot(listing: Listing) -> None:
    _begin(listing)
    listing.add(
        "torch.cuda.init()",
        'number = int("1000")',
        "spare = [number] * 10",
        "before = sys.getrefcount(number)",
    )
    listing.add("torch.cuda.memory_snapshot((0, number))", "assert sys.getrefcount(number) == before")
