"""The lines under a result's table. Each knows what it is about, so that no code reads its text."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Self, TypeAlias

Topic: TypeAlias = Literal[
    "warning",
    "statistic",  # says no more than a row of `table` does
    "strength",  # of the instruments
    "absorbed",  # lists the effects
    "dropped",  # counts the rows that those leave out
    "outcome",  # says how its levels are coded
    "levels",  # says that the table lacks those of a large factor
]


class Remark(NamedTuple):
    """If it names a `row`, the number stands between `text` and `after`."""

    text: str
    topics: tuple[Topic, ...] = ()
    row: int | None = None
    after: str = ""

    def __str__(self) -> str:
        return f"{self.text}{'' if self.row is None else self.row}{self.after}"


class Remarks(tuple[str, ...]):
    """A tuple of different strings, which keeps their `records` when it is added to another."""

    records: tuple[Remark, ...]

    def __new__(cls, given: Iterable[str | Remark] = ()) -> Self:
        found = (Remark(x) if isinstance(x, str) else x for x in getattr(given, "records", given))
        by_text = {str(one): one for one in found}
        self = super().__new__(cls, by_text)
        self.records = tuple(by_text.values())
        return self

    @classmethod
    def on(cls, topic: Topic, *texts: str) -> Self:
        return cls(Remark(text, (topic,)) for text in texts)

    def __add__(self, other: Iterable[str | Remark]) -> "Remarks":  # type: ignore[override]
        return Remarks(self.records + Remarks(other).records)

    def __radd__(self, other: Iterable[str]) -> "Remarks":
        return Remarks(other) + self

    def about(self, topic: Topic) -> "Remarks":
        return Remarks(one for one in self.records if topic in one.topics)

    def without(self, *topics: Topic) -> "Remarks":
        return Remarks(one for one in self.records if {*topics}.isdisjoint(one.topics))

    def renumbered(self, number: Callable[[int], int]) -> "Remarks":
        return Remarks(x if x.row is None else x._replace(row=number(x.row)) for x in self.records)


def warning(*texts: str) -> Remarks:
    return Remarks.on("warning", *(f"Warning: {text}" for text in texts))
