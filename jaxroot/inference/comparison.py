"""Several fits side by side."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from jaxroot.core.arrays import PyTree
from jaxroot.core.checks import check_count
from jaxroot.inference.result import Inference, aligned, as_html

_STARS = 0.05, 0.01, 0.001
_LIKELIHOODS = {"loglik": "log-likelihood", "aic": "AIC", "bic": "BIC"}
_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    # Brackets and stars after a line break would be read as its options.
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "θ": r"$\theta$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "\n": " ",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """Fits side by side. It prints as text, and a notebook shows it as HTML."""

    _fits: dict[str, Inference]
    _digits: int
    _stars: bool
    _exponentiate: bool

    def to_frame(self, level: float = 0.95) -> PyTree:
        """The numbers, with a row for each parameter and columns of (fit, statistic)."""
        frames = {
            label: fit.to_frame(level, exponentiate=self._exponentiate)
            for label, fit in self._fits.items()
        }
        import pandas

        return pandas.concat(frames, axis=1, sort=False)

    def to_html(self) -> str:
        """An HTML table."""
        return as_html("", [self._header(), *self._body(), *self._footer()], self._notes())

    def to_latex(self) -> str:
        """A `tabular`, followed by its notes. It needs no package."""

        def lines(rows: list[list[str]], numeric: bool = False) -> list[str]:
            cell = _latex_number if numeric else _latex
            cells = ([_latex(name), *map(cell, rest)] for name, *rest in rows)
            return [*(" & ".join(row) + r" \\" for row in cells), r"\hline"]

        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'r' * len(self._fits)}}}",
                r"\hline",
                *lines([self._header()]),
                *lines(self._body(), numeric=True),
                *lines(self._footer()),
                r"\end{tabular}",
                *(rf"\par {_latex(note)}" for note in self._notes()),
            ]
        )

    def __repr__(self) -> str:
        body = [self._header(), *self._body()]
        lines = [line.rstrip() for line in aligned([*body, *self._footer()])]
        rule = "-" * max(map(len, lines))
        parts = lines[:1], lines[1 : len(body)], lines[len(body) :], self._notes()
        return f"\n{rule}\n".join(map("\n".join, parts))

    _repr_html_ = to_html

    def _header(self) -> list[str]:
        return ["", *self._fits]

    def _body(self) -> list[list[str]]:
        columns = [self._cells(fit) for fit in self._fits.values()]
        rows = []
        for name in dict.fromkeys(name for column in columns for name in column):
            estimates, errors = zip(*(cells.get(name, ("", "")) for cells in columns), strict=True)
            rows += [[name, *estimates], ["", *errors]]
        return rows

    def _cells(self, fit: Inference) -> dict[str, tuple[str, str]]:
        estimates, errors = fit._estimates(self._exponentiate)
        stars = np.zeros(len(errors), int)
        if self._stars:
            stars = np.less.outer(fit._pvalue(), _STARS).sum(axis=1)
        return {
            name: (self._number(estimate) + "*" * count, f"({self._number(error)})")
            for name, estimate, error, count in zip(
                fit.names, estimates, errors, stars, strict=True
            )
        }

    def _number(self, value: float) -> str:
        return f"{value:#.{self._digits}g}".replace(".e", "e").removesuffix(".")

    def _footer(self) -> list[list[str]]:
        fits = self._fits.values()
        rows = [
            ["observations", *(f"{float(fit.n):,.12g}" for fit in fits)],
            ["clusters", *(" × ".join(f"{int(g):,}" for g in fit.n_clusters) for fit in fits)],
            ["lags", *("" if fit.lags is None else str(fit.lags) for fit in fits)],
            ["covariance", *(fit.correction for fit in fits)],
        ]
        for member, label in _LIKELIHOODS.items():
            values = [getattr(fit, member, None) for fit in fits]
            rows.append([label, *("" if x is None else f"{float(x):,.2f}" for x in values)])
        return [row for row in rows if any(row[1:])]

    def _notes(self) -> list[str]:
        notes = ["Standard errors are in parentheses."]
        if self._exponentiate:
            notes.append("Estimates are exponentiated, with errors by the delta method.")
        if self._stars:
            notes.append(", ".join(f"{'*' * i} p < {p}" for i, p in enumerate(_STARS, 1)))
        own = (f"{label}: {note}" for label, fit in self._fits.items() for note in fit._notes())
        return [*notes, *own]


def table(
    fits: Inference | Iterable[Inference] | Mapping[str, Inference],
    *,
    digits: int = 4,
    stars: bool = False,
    exponentiate: bool = False,
) -> Comparison:
    """Several fits side by side, with their parameters matched by name.

    The result prints as text, and has `to_html()`, `to_latex()` and `to_frame()`.

    Args:
        fits: A list of results, or a dict whose keys head the columns.
        digits: The significant digits to show.
        stars: Whether to mark p values below 0.05, 0.01 and 0.001.
        exponentiate: Whether to show exp(θ), such as odds ratios.

    >>> H, x = lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0, 7.0])
    >>> print(jaxroot.table({c: jaxroot.sandwich(H, x, 4.0, correction=c) for c in ("HC0", "HC1")}))
                      HC0      HC1
    ------------------------------
    theta           4.000    4.000
                  (1.275)  (1.472)
    ------------------------------
    observations        4        4
    covariance        HC0      HC1
    ------------------------------
    Standard errors are in parentheses.
    """
    check_count(digits, "digits")
    if not isinstance(fits, Mapping):
        several = fits if isinstance(fits, Iterable) else [fits]
        fits = {f"({i})": fit for i, fit in enumerate(several, 1)}
    labelled = {str(label): fit for label, fit in fits.items()}
    if not labelled or len(labelled) < len(fits):
        raise ValueError("`table` needs at least one fit, and a different label for each.")
    for label, fit in labelled.items():
        if not isinstance(fit, Inference):
            raise TypeError(
                f"`table` takes results with standard errors, as from `sandwich`, but {label} is "
                f"a {type(fit).__name__}."
            )
        if len(set(fit._single("table").names)) < len(fit.names):
            raise ValueError(f"Two parameters of {label} have one name, so cannot be matched.")
    return Comparison(labelled, digits, bool(stars), bool(exponentiate))


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _latex_number(cell: str) -> str:
    """In math mode, for true minus signs and raised stars."""
    cell = re.sub(r"e([-+]\d+)", lambda power: rf"\times10^{{{int(power[1])}}}{{}}", cell)
    cell = re.sub(r"\*+", r"^{\g<0>}", re.sub("nan|inf", r"\\mathrm{\g<0>}", cell))
    return cell and f"${cell}$"
