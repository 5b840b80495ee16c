"""Steps on physical memory and its handles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from gpucts_cases.kits.steps.step import Between, Creates
from gpucts_cases.vmm.steps.base import (
    RESULT,
    AtAddress,
    Chunks,
    LiveHandle,
    NewHandle,
    VmmStep,
    goals_met,
    in_bytes,
)
from gpucts_cases.vmm.steps.ranges import BAD_SIZE
from gpucts_reference.vmm.contract import Kind, Violation, unless_mapped
from gpucts_reference.vmm.model import Effects, Handle, Memory, Model


@dataclass(frozen=True, kw_only=True)
class Granularity(VmmStep):
    """Asks for the minimum and the recommended granularity."""

    shareable: bool

    def apply(self, model: Model) -> Effects:
        return Effects(gives_granularities=True)

    def code(self, model: Model) -> Iterator[str]:
        queries = (f"driver.granularity({option}, {self.shareable})" for option in ("MINIMUM", "RECOMMENDED"))
        yield f"{RESULT} = {', '.join(queries)}"

    def result(self) -> str:
        return RESULT


@dataclass(frozen=True, kw_only=True)
class Create(VmmStep):
    """Creates physical memory, which can be exported as an fd if it is shareable."""

    handle: NewHandle
    chunks: Chunks
    shareable: bool

    def apply(self, model: Model) -> Effects:
        memory = Memory(int(self.chunks), self.shareable)
        model.handles[self.handle] = Handle(self.process, memory, self.handle)
        if self.process:
            model.created_by_second.append(memory)
        return Effects(new_handle=self.handle)

    def code(self, model: Model) -> Iterator[str]:
        shareable = ", shareable=True" if self.shareable else ""
        yield f"{self.result()} = driver.create({in_bytes(self.chunks)}{shareable})"

    def result(self) -> str:
        return f"handles[{self.handle!r}]"

    def violation(self, model: Model) -> Violation | None:
        return BAD_SIZE if self.chunks % 1 or not self.chunks else None

    def simpler(self) -> Iterator["Create"]:
        yield from super().simpler()
        if self.shareable:
            yield replace(self, shareable=False)


@dataclass(frozen=True, kw_only=True)
class Release(VmmStep):
    """Releases one reference to a handle."""

    handle: LiveHandle

    def apply(self, model: Model) -> Effects:
        del model.handles[self.handle]
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        yield f"driver.release(handles[{self.handle!r}])"

    def goals(self, model: Model) -> Iterator[str]:
        is_mapped = model.is_mapped(model.handles[self.handle].memory)
        return goals_met({self.op: True, "release while mapped": is_mapped})


@dataclass(frozen=True, kw_only=True)
class Properties(VmmStep):
    """Asks for the allocation properties of a handle."""

    handle: LiveHandle

    def apply(self, model: Model) -> Effects:
        return Effects(properties_of=model.handles[self.handle])

    def code(self, model: Model) -> Iterator[str]:
        yield f"{RESULT} = properties_of(driver, handles[{self.handle!r}])"

    def result(self) -> str:
        return RESULT


@dataclass(frozen=True, kw_only=True)
class Retain(AtAddress):
    """Gets a new reference to the handle that is mapped at an address."""

    handle: Annotated[str | None, Creates("handles")] = None
    """Without a name, the value is only compared, and the reference is never released."""

    def apply(self, model: Model) -> Effects:
        if (mapping := self.reserved(model).mapping_at(self.at)) is None:
            return Effects()
        if self.handle is not None:
            model.handles[self.handle] = mapping.handle
        return Effects(retained=mapping.handle, retained_as=self.handle)

    def code(self, model: Model) -> Iterator[str]:
        yield f"{self.result()} = driver.retain({self.address})"

    def result(self) -> str:
        return RESULT if self.handle is None else f"handles[{self.handle!r}]"

    def violation(self, model: Model) -> Violation | None:
        return unless_mapped(self.reserved(model), int(self.at), 1, Kind.FORBIDDEN)

    def goals(self, model: Model) -> Iterator[str]:
        (mapping,) = self.reserved(model).within(int(self.at), 1)
        return goals_met(
            {
                self.op: True,
                "retain at an interior address": self.at > mapping.at,
                "retain after release": not model.has_handle(mapping.handle.memory),
            }
        )


@dataclass(frozen=True, kw_only=True)
class Churn(VmmStep):
    """Creates, maps and frees many short-lived chunks, none of which may get a live handle or address."""

    times: Annotated[int, Between(1, 10**5)]

    def apply(self, model: Model) -> Effects:
        return Effects(reports_clash=True)

    def code(self, model: Model) -> Iterator[str]:
        live_handles = {each.origin: None for each in model.handles.values() if each.process == self.process}
        sizes = {
            name: each.chunks for name, each in model.reservations.items() if each.process == self.process
        }
        yield f"live_handles = {{handles[name]: name for name in {[*live_handles]!r}}}"
        yield f"live_ranges = {{name: (reservations[name], n * chunk) for name, n in {sizes!r}.items()}}"
        yield f"{RESULT} = churn(driver, chunk, {self.times}, live_handles, live_ranges)"

    def result(self) -> str:
        return RESULT
