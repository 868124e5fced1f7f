"""Several fits side by side."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxroot.core.arrays import Scalar
from jaxroot.core.checks import check_choice, check_count
from jaxroot.inference.reference import upper_tail
from jaxroot.inference.result import Inference, aligned, as_html

if TYPE_CHECKING:
    import pandas

_STARS = 0.05, 0.01, 0.001
_STATISTICS = {
    **{key: key for key in ("effects", "observations", "clusters", "lags", "covariance")},
    **{"r2": "R²", "within_r2": "within R²", "pseudo_r2": "pseudo-R²"},
    **{"loglik": "log-likelihood", "aic": "AIC", "bic": "BIC"},
    **{"first_stage_f": "first-stage F", "overidentification": "over-identification J"},
}
_SEVERAL = "effects", "clusters", "first_stage_f"  # which may take more than one row
_GREEK = {
    letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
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
    **_GREEK,
    "²": "$^2$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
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
    _rows: dict[str, str]  # the label of each parameter that is shown
    _footer: list[list[str]]

    def to_frame(self, level: float = 0.95) -> "pandas.DataFrame":
        """The numbers, with a row for each parameter and columns of (fit, statistic)."""
        frames = {
            label: fit.to_frame(level, exponentiate=self._exponentiate)
            for label, fit in self._fits.items()
        }
        import pandas

        return pandas.concat(frames, axis=1, sort=False).loc[list(self._rows)]

    def to_html(self) -> str:
        """An HTML table."""
        return as_html("", [self._header(), *self._body(), *self._footer], self._notes())

    def to_latex(self) -> str:
        """A `tabular`, followed by its notes. It needs the package booktabs."""

        def lines(rows: list[list[str]], numeric: bool = False) -> list[str]:
            cell = _latex_number if numeric else _latex
            cells = ([_latex(name), *map(cell, rest)] for name, *rest in rows)
            return [r"\midrule", *(" & ".join(row) + r" \\" for row in cells)] if rows else []

        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'c' * len(self._fits)}}}",
                r"\toprule",
                *lines([self._header()])[1:],
                *lines(self._body(), numeric=True),
                *(re.sub(r"(?<=& )-(?=\d)", "$-$", line) for line in lines(self._footer)),
                r"\bottomrule",
                r"\end{tabular}",
                *(rf"\par\smallskip{{\footnotesize {_latex(note)}}}" for note in self._notes()),
            ]
        )

    def __repr__(self) -> str:
        body = [self._header(), *self._body()]
        lines = [line.rstrip() for line in aligned([*body, *self._footer])]
        rule = "-" * max(map(len, lines))
        parts = lines[:1], lines[1 : len(body)], lines[len(body) :], self._notes()
        return f"\n{rule}\n".join(map("\n".join, filter(None, parts)))

    _repr_html_ = to_html

    def _header(self) -> list[str]:
        return ["", *self._fits]

    def _body(self) -> list[list[str]]:
        columns = [self._cells(fit) for fit in self._fits.values()]
        rows = []
        for label in dict.fromkeys(self._rows.values()):
            # Parameters with one label share a row, unless a single fit has several of them.
            names = [name for name, own in self._rows.items() if own == label]
            found = ([cells[name] for name in names if name in cells] for cells in columns)
            for row in itertools.zip_longest(*found, fillvalue=("", "")):
                estimates, errors = zip(*row, strict=True)
                rows += [[label, *estimates], ["", *errors]]
        return rows

    def _cells(self, fit: Inference) -> dict[str, tuple[str, str]]:
        estimates, errors = fit._estimates(self._exponentiate)
        stars = np.zeros(len(errors), int)
        if self._stars:
            stars = np.less.outer(fit._pvalue(), _STARS).sum(axis=1)
        return {
            name: (
                self._number(estimate) + "*" * count,
                f"({self._number(error)})" * bool(estimate == estimate),
            )
            for name, estimate, error, count in zip(
                fit.names, estimates, errors, stars, strict=True
            )
        }

    def _number(self, value: Scalar) -> str:
        return f"{value:#.{self._digits}g}".replace(".e", "e").removesuffix(".")

    def _notes(self) -> list[str]:
        notes = ["Standard errors are in parentheses."]
        if self._exponentiate:
            notes.append("Estimates are exponentiated, with errors by the delta method.")
        if self._stars:
            notes.append(", ".join(f"{'*' * i} p < {p}" for i, p in enumerate(_STARS, 1)))
        owners: dict[str, list[str]] = {}
        for label, fit in self._fits.items():
            own = fit._notes().without("statistic")
            for note in own.without("absorbed") if fit._report("effect_names") else own:
                owners.setdefault(note, []).append(label)
        return [*notes, *(f"{', '.join(labels)}: {note}" for note, labels in owners.items())]


def table(
    fits: Inference | Iterable[Inference] | Mapping[str, Inference],
    *,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    statistics: str | Sequence[str] | None = None,
    digits: int = 4,
    stars: bool = False,
    exponentiate: bool = False,
) -> Comparison:
    """Several fits side by side, with their parameters matched by name.

    The result prints as text, and has `to_html()`, `to_latex()` and `to_frame()`.

    Args:
        fits: A list of results, or a dict whose keys head the columns.
        keep: The rows to show, in order. Each entry is a parameter's name or label, a variable,
            or else a regular expression.
        drop: Rows to leave out, likewise.
        labels: Text to show for parameters, variables, effects and the rows of statistics.
        statistics: The rows at the foot, in order. By default, all that apply of "effects",
            "observations", "clusters", "lags", "covariance", "r2", "within_r2", "pseudo_r2",
            "loglik", "aic", "bic", "first_stage_f" and "overidentification".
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
    if not isinstance(labels, Mapping | None):
        raise TypeError(f'`labels` maps names to text, as {{"educ": "Schooling"}}, not {labels!r}.')
    texts, every = {str(k): str(x) for k, x in (labels or {}).items()}, list(labelled.values())
    rows = _parameters(every, _listed(keep), _listed(drop) or [], texts)
    footer = _statistics(every, _listed(statistics), texts)
    return Comparison(labelled, digits, bool(stars), bool(exponentiate), rows, footer)


def _listed(given: str | Iterable[str] | None) -> list[str] | None:
    return None if given is None else [given] if isinstance(given, str) else list(map(str, given))


def _parameters(
    fits: Sequence[Inference], keep: list[str] | None, drop: list[str], labels: Mapping[str, str]
) -> dict[str, str]:
    """The label of each that is shown, by name."""
    parts: dict[str, Any] = {}
    for fit in fits:
        known = fit._report("parts") or {}
        parts |= {name: known.get(name) or _parts_in(name) for name in fit.names}

    def label(name: str) -> str:
        each = (
            labels.get(k, k) + ("" if x is None else f": {level_text(x)}") for k, x in parts[name]
        )
        return labels.get(name, " × ".join(each))

    def matching(entry: str, option: str) -> list[str]:
        """In the first sense in which it matches any."""
        senses: list[Callable[[str], Any]] = [
            lambda name: entry in (name, label(name)),
            lambda name: any(entry in (k, f"C({k})", labels.get(k)) for k, _ in parts[name]),
            lambda name: name.startswith(f"{entry}["),
        ]
        with contextlib.suppress(re.error):
            pattern = re.compile(entry)
            senses += [pattern.search, lambda name: pattern.search(label(name))]
        for sense in senses:
            if found := [name for name in parts if sense(name)]:
                return found
        known = ", ".join([*parts][:12]) + ", …" * (len(parts) > 12)
        raise ValueError(f"{entry!r} in `{option}` matches no parameter. They are: {known}.")

    kept = [*parts] if keep is None else [x for entry in keep for x in matching(entry, "keep")]
    dropped = {name for entry in drop for name in matching(entry, "drop")}
    return {name: label(name) for name in kept if name not in dropped}


def level_text(level: object) -> str:
    """Without the ".0" of a whole number, or the time of a date at midnight."""
    text = str(level)
    return text.removesuffix(".0" if isinstance(level, float) else " 00:00:00")


def _parts_in(name: str) -> tuple[tuple[str, str | None]]:
    """For a result that has no formula, such as one of margins."""
    level = re.fullmatch(r"(?:C\((\w+)\)|(\w+))\[T\.([^\]]*)\]", name)
    return ((level[1] or level[2], level[3]) if level else (name, None),)


def _statistics(
    fits: Sequence[Inference], chosen: list[str] | None, labels: Mapping[str, str]
) -> list[list[str]]:
    rows = []
    for key in _STATISTICS if chosen is None else chosen:
        check_choice(key, "statistics", tuple(_STATISTICS))
        columns = [_entries(fit, key, labels) for fit in fits]
        for name in dict.fromkeys(name for column in columns for name in column):
            cells = [column.get(name, "no" * (key == "effects")) for column in columns]
            label = labels.get(name, name if key in _SEVERAL else labels.get(key, name))
            rows += [[label, *cells]] * any(cells)
    return rows


def _entries(fit: Inference, key: str, labels: Mapping[str, str]) -> dict[str, str]:
    """One fit's entries in the rows of one statistic. Only those that are asked for are found."""
    label = _STATISTICS[key]
    match key:
        case "effects":
            return {f"{labels.get(x, x)} {label}": "yes" for x in fit._report("effect_names") or ()}
        case "observations":
            return {label: f"{float(fit.n):,.12g}"}
        case "clusters":
            ways = " and ".join(labels.get(x, x) for x in fit._report("clusters") or ())
            return {"clustered by": ways, label: " × ".join(f"{int(g):,}" for g in fit.n_clusters)}
        case "lags":
            return {label: "" if fit.lags is None else str(fit.lags)}
        case "covariance":
            return {label: fit.correction}
        case "r2" | "within_r2" | "pseudo_r2":
            value = (fit._report("fit") or {}).get(key)
            return {label: "" if value is None else f"{value:.3f}"}
        case "loglik" | "aic" | "bic":
            value = getattr(fit, key, None)
            return {label: "" if value is None else f"{float(value):,.2f}"}
    found = fit._report("instruments") or {"stages": {}, "j": None}
    if key == "first_stage_f":
        stages = found["stages"].items()
        return {f"{label}, {labels.get(k, k)}": f"{x['effective_f']:,.1f}" for k, x in stages}
    J, df = (fit.j_statistic, fit.j_df) if hasattr(fit, "j_df") else found["j"] or (0, 0)  # type: ignore[attr-defined]
    return {label: f"{J:.3f} (p = {upper_tail(np.float64(J), df, None):.3f})" if df else ""}


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _latex_number(cell: str) -> str:
    """In math mode, for true minus signs and raised stars."""
    cell = re.sub(r"e([-+]\d+)", lambda power: rf"\times10^{{{int(power[1])}}}{{}}", cell)
    cell = re.sub(r"\*+", r"^{\g<0>}", re.sub("nan|inf", r"\\mathrm{\g<0>}", cell))
    return cell and f"${cell}$"
