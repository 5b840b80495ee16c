"""What known defects mean for a program: their impacts, what it must use to meet them, and their ranking."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable

from gpucts.errors import BadInput
from gpucts.record import Advice

UNRATED = ""
"""The impact of an entry that states none."""
_IMPACT_NAMES = {
    "wrong-result": ("silently wrong result", "silently wrong results"),
    "crash": ("crash or hang", "crashes or hangs"),
    "lost-memory": ("loss of memory", "losses of memory"),
    "wrong-refusal": ("wrong refusal", "wrong refusals"),
    "slow": ("slowdown", "slowdowns"),
    "cosmetic": ("cosmetic", "cosmetic"),
    UNRATED: ("unrated", "unrated"),
}
IMPACTS = tuple(impact for impact in _IMPACT_NAMES if impact != UNRATED)
"""The values of an entry's `impact`, worst first."""

DTYPES = ("float16", "bfloat16", "float32", "float64")
USES = {
    "graphs": "CUDA graphs, also through torch.compile's reduce-overhead mode",
    "pools": "torch.cuda.MemPool, or checkpoints of a pool",
    "expandable": "expandable_segments:True",
    "ipc": "GPU tensors or events shared between processes",
    "threads": "several threads that use the GPU",
    "streams": "several streams, or record_stream",
    "multi-gpu": "several GPUs in one process",
    "pinned": "pinned host memory",
    "fork": "a process forked after the GPU was first used",
    "oom": "allocations at the limit of the GPU's memory, or of a memory fraction",
    "options": "other allocator options, such as max_split_size_mb, or a memory fraction",
    "malloc-async": "backend:cudaMallocAsync",
    "pluggable": "a pluggable allocator",
    "statistics": "memory statistics, snapshots or the memory history",
    "compile": "torch.compile, torch.export, or meta and fake tensors",
    "autocast": "torch.autocast",
    "vmap": "torch.vmap",
    "strided": "tensors that are not plainly contiguous: transposed, sliced or expanded",
    "copy-on-write": "tensors from torch._lazy_clone",
    **{dtype: f"tensors of {dtype}" for dtype in DTYPES},
    "segment_reduce": "torch.segment_reduce",
    "igamma": "torch.igamma or torch.igammac (torch.special.gammainc, gammaincc)",
    "vmm": "direct calls of the driver's memory API, such as cuMemMap or hipMemMap",
    "extremes": "NaN, infinite, tiny or huge values, or empty or huge tensors",
    "mistakes": "a mistake of its own, such as invalid arguments or a forbidden call in a capture",
    "driver-errors": "a driver that fails a call which normally succeeds",
}
"""The words of an entry's `uses`, each with what a program that matches it has or does."""
_RARE_USES = {"vmm", "copy-on-write", "extremes", "mistakes", "driver-errors"}
_LONGEST_USE = 40
_BACKEND_NAMES = {"cpu": "CPU", "cuda": "CUDA", "rocm": "ROCm"}


def impact_of(advice: Advice) -> str:
    """Returns one of IMPACTS, or UNRATED. A record from a later release may name other impacts."""
    return advice.impact if advice.impact in IMPACTS else UNRATED


def impact_name(impact: str) -> str:
    """Returns an impact in words, such as "crash or hang"."""
    return _IMPACT_NAMES.get(impact, _IMPACT_NAMES[UNRATED])[0]


def count_by_impact(defects: Iterable[Advice]) -> dict[str, int]:
    """Counts each defect once, even if it is given for several devices. The worst impact comes first."""
    counts = Counter({defect.case_id: impact_of(defect) for defect in defects}.values())
    return {impact: counts[impact] for impact in _IMPACT_NAMES if counts[impact]}


def counts_in_words(defects: Iterable[Advice]) -> str:
    """Returns a text such as "2 silently wrong results, 1 crash or hang"."""
    counts = count_by_impact(defects).items()
    return ", ".join(f"{count:,} {_IMPACT_NAMES[impact][count != 1]}" for impact, count in counts)


def also_needs(advice: Advice, uses: Collection[str] = ()) -> list[str]:
    """Returns what a program must use besides `uses` to meet the defect. Any one of its dtypes suffices."""
    missing = [word for word in advice.uses if word not in uses and word not in DTYPES]
    dtypes = [word for word in advice.uses if word in DTYPES]
    if dtypes and not any(dtype in uses for dtype in dtypes):
        missing.append(" or ".join(dtypes))
    return missing


def concerns(advice: Advice, uses: Collection[str]) -> bool:
    """Returns whether `--uses` keeps the defect: it involves one of them, or does not say what it needs."""
    return not uses or not advice.uses or any(word in uses for word in advice.uses)


def rank(advice: Advice, uses: Collection[str] = ()) -> tuple[int, bool, int, bool, str]:
    """Returns the key that sorts worst first: by impact, and then by how easily a program meets it."""
    missing = also_needs(advice, uses)
    is_rare = not _RARE_USES.isdisjoint(missing) or _is_only_suspected(advice)
    on_some_setups = bool(advice.versions) or len(advice.backends) < 2
    severity = list(_IMPACT_NAMES).index(impact_of(advice))
    return severity, is_rare, len(missing), on_some_setups, advice.case_id


def worst_first(defects: Iterable[Advice], uses: Collection[str] = ()) -> list[Advice]:
    """Ranks the defects that concern these uses, or all of them if no use is given."""
    kept = (defect for defect in defects if concerns(defect, uses))
    return sorted(kept, key=lambda defect: rank(defect, uses))


def releases(advice: Advice) -> str:
    """Returns the affected releases, such as "torch >=2.8,<2.13.0rc1" or "all releases"."""
    return ", ".join(f"{name} {allowed}" for name, allowed in advice.versions.items()) or "all releases"


def where_seen(advice: Advice) -> str:
    """Returns a text such as "seen on CPU and CUDA; suspected on ROCm"."""
    seen = [name for name in advice.backends if name not in advice.unobserved]
    parts = {"seen": seen, "suspected": advice.unobserved}
    return "; ".join(f"{how} on {backend_names(names)}" for how, names in parts.items() if names)


def backend_caveat(advice: Advice) -> str:
    """Returns a text such as "ROCm only" or "suspected on CUDA", or else nothing."""
    if _is_only_suspected(advice):
        return where_seen(advice)
    return f"{backend_names(advice.backends)} only" if len(advice.backends) == 1 else ""


def _is_only_suspected(advice: Advice) -> bool:
    return bool(advice.backends) and set(advice.backends) == set(advice.unobserved)


def backend_names(backends: Iterable[str]) -> str:
    return " and ".join(_BACKEND_NAMES.get(name, name) for name in sorted(backends))


def parse_impact(text: str) -> str:
    return _one_of(text, IMPACTS, "impact")


def parse_uses(texts: Iterable[str], defects: Iterable[Advice] = ()) -> tuple[str, ...]:
    """Reads the values of `--uses`. The defects may bring words of a site's own."""
    allowed = dict.fromkeys([*USES, *(word for defect in defects for word in defect.uses)])
    return tuple(dict.fromkeys(_one_of(word, allowed, "use") for word in words_in(texts, "--uses")))


def parse_entry_use(text: str) -> str:
    """Reads a word of an entry's `uses`. A site may add its own, unless it looks like a misspelt one."""
    word = text.strip().casefold()
    if not re.fullmatch(rf"[a-z0-9][a-z0-9_-]{{0,{_LONGEST_USE - 1}}}", word):
        raise BadInput(f"a use is one word of at most {_LONGEST_USE} letters, digits, - and _: {text!r:.100}")
    return _one_of(word, USES, "use") if difflib.get_close_matches(word, USES, cutoff=0.8) else word


def words_in(texts: Iterable[str], option: str) -> list[str]:
    """Splits the values of an option at commas and spaces."""
    words = []
    for text in texts:
        if not (found := text.replace(",", " ").split()):
            raise BadInput(f"{option} is empty")
        words += found
    return words


def _one_of(text: str, allowed: Collection[str], kind: str) -> str:
    word = text.strip().casefold()[:100]
    for candidate in allowed:
        if re.sub("[_ ]", "-", word) == candidate.replace("_", "-"):
            return candidate
    nearest = difflib.get_close_matches(word, allowed, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise BadInput(f"unknown {kind} {word!r}.{hint} The {kind}s are {', '.join(allowed)}")
