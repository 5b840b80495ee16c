"""Two ways to make the allocator run out of memory."""

import torch

from gpucts_cases.driver import Driver
from gpucts_reference.allocator import SMALL_CHUNK


class MemoryLimit:
    """By torch's own per-process fraction."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.capacity = gpu, torch.cuda.get_device_properties(gpu).total_memory
        self.bytes: int | None = None

    def set(self, limit: int | None) -> None:
        self.bytes = limit
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, (limit or self.capacity) / self.capacity), self.gpu
        )

    def leave(self, spare: int) -> None:
        self.set(torch.cuda.memory_reserved(self.gpu) + spare)

    def read(self) -> int:
        return round(torch.cuda.get_per_process_memory_fraction(self.gpu) * self.capacity)


class FullGpu:
    """By taking the GPU's free memory from the driver, as another process would."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._ballast = driver, list[int]()
        self.bytes: int | None = None

    def set(self, limit: None) -> None:
        self.bytes = limit
        while self._ballast:
            self._driver.release(self._ballast.pop())

    def leave(self, spare: int) -> None:
        self.set(None)
        self.bytes = torch.cuda.memory_reserved(self._driver.index) + spare
        free = torch.cuda.mem_get_info(self._driver.index)[0] // SMALL_CHUNK * SMALL_CHUNK
        self._ballast.append(self._driver.create(-((spare - free) // SMALL_CHUNK) * SMALL_CHUNK))
