"""The other ways in which memory comes into a program and leaves it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from gpucts_cases.allocator.steps.base import AllocatorStep, LiveBlock, on_stream
from gpucts_cases.kits.steps.step import Between, Positive
from gpucts_reference.allocator.model import Block, Copied, Effects, Model

ResizeWay = Literal["storage", "tensor", "through_zero"]
ExportWay = Literal["protocol", "capsule", "dropped", "refused"]
RESIZE_WAYS: tuple[ResizeWay, ...] = get_args(ResizeWay)
EXPORT_WAYS: tuple[ExportWay, ...] = get_args(ExportWay)


@dataclass(frozen=True, kw_only=True)
class Resize(AllocatorStep):
    """Resizes a block's storage, or the tensor, or frees the storage and then allocates it as FSDP does."""

    asks_for_a_block = True

    block: LiveBlock
    size: Positive
    way: ResizeWay = "storage"

    def can_run(self, model: Model) -> bool:
        """A tensor that shrinks keeps its storage."""
        return super().can_run(model) and (self.way != "tensor" or self.size > model.blocks[self.block].size)

    def apply(self, model: Model) -> Effects:
        old, new = model.blocks[self.block], self._request(model)
        model.blocks[self.block] = new
        kept = (
            None if self.way == "through_zero" else Copied(self.block, min(old.size, new.size), old.pattern)
        )
        return Effects(allocated=[new], freed=[old], request=new, copied=kept, may_release=True)

    def apply_failed(self, model: Model) -> Effects:
        effects = Effects(request=self._request(model), may_release=True)
        if self.way == "through_zero":
            effects.freed.append(model.blocks.pop(self.block))
        else:
            effects.failed_to_resize = model.blocks[self.block]
        return effects

    def code(self, model: Model) -> Iterator[str]:
        block, old = f"blocks[{self.block}]", model.blocks[self.block]
        if self.way == "tensor":
            lines = [f"{block}.resize_({self.size})"]
        else:
            sizes = (0, self.size) if self.way == "through_zero" else (self.size,)
            lines = [f"{block}.untyped_storage().resize_({size})" for size in sizes]
            lines.append(f"{block}.set_({block}.untyped_storage())")
        lines.append(f"addresses.append({block}.data_ptr())")
        if self.way != "through_zero":
            lines.append(f"results.copy = stretches({block}[:{min(old.size, self.size)}])")
        return on_stream(old.stream, *lines, f"write(kernels, {block}, {model.number + 1})")

    def code_after_failure(self, model: Model) -> Iterator[str]:
        block = f"blocks[{self.block}]"
        if self.way == "through_zero":
            yield f"del {block}"
        else:  # a shape that exceeds the storage is put right, before anything reads out of bounds
            yield f"results.sizes = len({block}), {block}.untyped_storage().nbytes()"
            yield f"{block}.set_({block}.untyped_storage())"

    def objection(self, model: Model) -> str | None:
        if self.block in model.foreign_names:
            return "a block whose name has been that of foreign memory cannot be resized"
        return super().objection(model)

    def in_rounds(self) -> None:
        return None

    def _request(self, model: Model) -> Block:
        pool = next(reversed(model.entered[self.thread]), None)
        return Block(self.size, model.blocks[self.block].stream, pool, model.number, model.number)


@dataclass(frozen=True, kw_only=True)
class ExportDlpack(AllocatorStep):
    """Exports a block by DLPack. The importer keeps it alive, unless the export is dropped or refused."""

    block: LiveBlock
    way: ExportWay = "protocol"

    def take(self, model: Model, failed: bool = False) -> Effects:
        if self.way in ("protocol", "capsule"):
            model.foreign_names.add(self.block)
        return super().take(model, failed)

    def apply(self, model: Model) -> Effects:
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        block = f"blocks[{self.block}]"
        yield {
            "protocol": f"{block} = torch.from_dlpack({block})",
            "capsule": f"{block} = torch.from_dlpack(torch.utils.dlpack.to_dlpack({block}))",
            "dropped": f"torch.utils.dlpack.to_dlpack({block})",
            "refused": f"refuse_export({block})",
        }[self.way]


@dataclass(frozen=True, kw_only=True)
class ImportDlpack(AllocatorStep):
    """Imports foreign memory by DLPack, and drops it. Its deleter must run once, after the last view."""

    words: Annotated[int, Between(2, 2**20)] = 2

    def apply(self, model: Model) -> Effects:
        return Effects(imports_foreign_memory=True)

    def code(self, model: Model) -> Iterator[str]:
        yield f"results.deleter_calls = import_and_drop(driver_of(host), {self.words})"

    def objection(self, model: Model) -> str | None:
        return "it takes memory from the driver" if model.may_run_out else super().objection(model)
