"""An option or a function does not do what its documentation says."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpucts_reference.problems import Problem


@dataclass(frozen=True, kw_only=True)
class WrongEffect(Problem):
    quantity = "effect"
    reading: str
    """Its name. A yes is 1, and a no is 0."""
    got: int
    least: int | None
    most: int | None
    misreading: str
    """The known mistake about roundup_power2_divisions that gives this value, if any."""

    def sentence(self) -> str:
        return f"{self.reading} = {self.got}, expected {self._expected()}"

    def assertion(self) -> Iterator[str]:
        value = f"found[{self.reading!r}]"
        if self.least == self.most:
            yield f"assert {value} == {self.least}, found"
        else:
            terms = (str(each) for each in (self.least, value, self.most) if each is not None)
            yield f"assert {' <= '.join(terms)}, found"

    def _expected(self) -> str:
        if self.least is None:
            return f"at most {self.most}"
        if self.most is None:
            return f"at least {self.least}"
        return str(self.least) if self.least == self.most else f"{self.least} to {self.most}"
