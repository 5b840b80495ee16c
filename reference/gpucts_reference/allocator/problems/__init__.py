"""What can be wrong with the allocator. The assertions use the names in the allocator's worker/helpers.py."""

from typing import NamedTuple


class Place(NamedTuple):
    """An address, and how a script finds it again: near the nth block that the program has allocated."""

    address: int
    nth: int
    offset: int

    @property
    def expression(self) -> str:
        return f"addresses[{self.nth}] + {self.offset}" if self.offset else f"addresses[{self.nth}]"
