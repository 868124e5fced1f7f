"""One table of estimates, as text or as HTML."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


class Summary(str):
    """Text that shows itself without quotes, and in a notebook as a table."""

    markup = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup


@dataclass(frozen=True)
class Table:
    title: str
    names: Sequence[str]
    columns: dict[str, np.ndarray]
    notes: Sequence[str]

    def render(self, most: int | None = None) -> Summary:
        """At `most` this many rows are written out."""
        names, notes = self.names[:most], list(self.notes)
        if hidden := len(self.names) - len(names):
            notes.insert(0, f"… and {hidden:,} more: see .summary()")
        rows = [["", *self.columns]] + [
            [name, *(_number(label, values[i]) for label, values in self.columns.items())]
            for i, name in enumerate(names)
        ]
        summary = Summary("\n".join([self.title, *aligned(rows), *notes]))
        summary.markup = as_html(self.title, rows, notes)
        return summary


def _number(label: str, value: float) -> str:
    if label == "df":
        return f"{value:.1f}"
    if label in ("z", "t") and abs(value) < 1e6:
        return f"{value:.2f}"
    return f"{value:.3g}" if label in ("z", "t", "p") else f"{value:.6g}"


def aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def as_html(title: str, rows: list[list[str]], notes: list[str]) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows[1:])
    # A notebook would typeset the text between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table>{title and cells("caption", [title])}'
        f"<thead><tr>{cells('th', rows[0])}</tr></thead><tbody>{body}</tbody></table>"
        f"{cells('p', notes)}</div>"
    )
