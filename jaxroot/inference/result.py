"""An estimate with its covariance, all that follows from the two, and their table."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, epsilon, xp
from jaxroot.core.control import as_numbers, in_float64, insist, is_traced, on_device, on_host
from jaxroot.core.pytrees import HasTheta, Layout, static
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.precision import at_own_precision
from jaxroot.inference import contrasts, joint
from jaxroot.inference.algebra import Factored, least_eigenvalue, transformed, without
from jaxroot.inference.contrasts import Directory, derived_names, linearised, positions
from jaxroot.inference.joint import WaldTest
from jaxroot.inference.reference import Student
from jaxroot.inference.remarks import Remarks, warning

if TYPE_CHECKING:
    import pandas

# Text, names, flat positions or a matrix; or a function of θ.
Restriction: TypeAlias = ArrayLike | Callable[[PyTree], PyTree]


class Summary(str):
    """Text that shows itself without quotes, and in a notebook as a table."""

    markup = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup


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


_FEW_CLUSTERS = 30
_SHOWN = 30
_EXPONENTIATED = (
    "Estimates and intervals are exponentiated, with errors by the delta method. The tests are of "
    "exp(θ) = 1."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Inference(HasTheta):
    """An estimate and how certain it is. It serves wherever a θ does.

    Attributes:
        theta: The estimate.
        cov: The covariance of the estimate (so V/n), in `ravel_pytree` order.
        n: The number of observations: rows, or the sum of their frequency weights.
        df: The degrees of freedom of t intervals and p values; None where they are normal. With
            CR2 and CR3 it is a flat array, with an entry for each parameter.
        n_clusters: The number of clusters in each way of clustering.
        residual: The distance of θ from the sample root, in standard errors, if H is smooth.
        names: The parameters' names, in `ravel_pytree` order.
        correction: Which covariance this is.
        lags: The number of Newey–West lags, or None.
        remarks: A tuple of strings: warnings about the fit, which the summary shows.
    """

    theta: PyTree
    cov: Array
    n: Scalar
    df: Scalar | None = None
    n_clusters: tuple[Scalar, ...] = ()
    residual: Array | None = None
    names: Sequence[str] = static()
    correction: str = static()
    lags: int | None = static(None)
    remarks: Remarks = static(Remarks())
    _own_reference: Student | None = None  # where `df` does not say all
    _factored: Factored | None = None  # where `cov` is too badly conditioned to compute with
    _triangle: Array | None = None  # the R of [X y Z], if the instruments were looked at

    # Without this, Python would iterate by calling `__getitem__` with 0, 1, 2, …
    __iter__ = None

    def __getitem__(self, name: str | list[str]) -> "pandas.Series | pandas.DataFrame":
        """The row of `to_frame()` for a name, or the rows for a list of them."""
        names = name if isinstance(name, list) else [name]
        if not all(isinstance(one, str) for one in names):
            raise TypeError(f"A result is indexed by name, not by {name!r}. Its θ is `.theta`.")
        places = positions(names, self.names)
        return self.to_frame().iloc[places if names is name else places[0]]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and Directory(self.names).find(name) is not None

    @property
    def stderr(self) -> PyTree:
        """The standard errors, with the structure of θ."""
        return self._shaped(self._stderr())

    @property
    def z(self) -> PyTree:
        """Each estimate over its standard error. It is a t statistic where there is a `df`."""
        return self._shaped(self._z())

    @property
    def pvalue(self) -> PyTree:
        """Two-sided p values for each parameter being zero, with the structure of θ."""
        return self._shaped(self._pvalue())

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The (lower, upper) ends of each confidence interval, with the structure of θ."""
        lower, upper = self._ends(level)
        return self._shaped(lower), self._shaped(upper)

    @precisely
    @at_own_precision
    def band(
        self, level: float = 0.95, *, key: ArrayLike | None = None, draws: int = 100_000
    ) -> tuple[PyTree, PyTree]:
        """The (lower, upper) ends of sup-t intervals, which cover all the parameters at once.

        The critical value is simulated, from a fixed seed unless there is a `key`.
        """
        cov, df = self._single("band").cov, self._reference.least_df()
        half = in_float64(joint.sup_t(cov, df, level, key, draws)) * self._stderr()
        return self._shaped(self._flat() - half), self._shaped(self._flat() + half)

    @precisely
    @at_own_precision
    def delta(self, function: Callable[[PyTree], PyTree]) -> "Inference":
        """The inference for `function(θ)`, which may return any pytree, by the delta method.

        The function may pick parameters by name, as in `lambda b: b["x"] / b["z"]`.
        """
        value, slopes = linearised(function, self._single("delta").theta, self.names)
        names = derived_names(Layout.of(value, self.cov.dtype), slopes, self._layout, self.names)
        return self._linearised(value, in_float64(slopes), names)

    @precisely
    def wald(self, restriction: Restriction | None = None, value: PyTree = 0.0) -> WaldTest:
        """Test the hypothesis that `restriction` equals `value`, in all its entries at once.

        Args:
            restriction: Linear equations as text, such as "a - 2*b = 1, c = d"; a function of θ;
                a list of parameters' names or flat positions; or a matrix R, for R·θ. By default,
                every parameter.
            value: One number, or one for each entry.
        """
        self._single("wald")
        if callable(restriction):
            return self.delta(restriction).wald(value=value)
        estimate, cov, reference, mixing = self._flat(), in_float64(self.cov), self._reference, None
        if not len(cov):
            raise ValueError("This fit has no parameters to test.")
        if restriction is not None or self._factored:
            given = np.eye(len(cov)) if restriction is None else restriction
            matrix, constant = self._restrictions(given, value)
            estimate = xp.sum(xp.where(matrix != 0, matrix * estimate, 0), axis=1) - constant
            reference = reference.of(matrix)
            if self._factored and len(matrix) > 1:
                mixing = self._factored.orthonormalising(matrix)
            cov = self._cov_of(matrix if mixing is None else mixing @ matrix)
        return joint.wald(estimate, cov, value, reference, self.cov.dtype, mixing)

    def summary(self, level: float = 0.95, *, exponentiate: bool = False) -> Summary:
        """A table of estimates, standard errors, tests and intervals, as a string.

        With `exponentiate` it shows exp(θ), such as odds ratios, and the same tests.
        """
        return self._summary(level, exponentiate)

    def to_frame(self, level: float = 0.95, *, exponentiate: bool = False) -> "pandas.DataFrame":
        """The table as a pandas DataFrame, indexed by the parameters' names."""
        columns = self._columns(level, exponentiate).values()
        labels = ["estimate", "stderr", "z", "pvalue", "lower", "upper", "df"]
        import pandas

        return pandas.DataFrame(dict(zip(labels, columns, strict=False)), index=list(self.names))

    def __repr__(self) -> str:
        if not self._is_printable:
            return f"{type(self).__name__}(theta={self.theta!r}, cov={self.cov!r})"
        return str(self._summary(most=_SHOWN))

    def _repr_html_(self) -> str | None:
        return self._summary(most=_SHOWN).markup if self._is_printable else None

    @property
    def _is_printable(self) -> bool:
        return getattr(self.cov, "ndim", 0) == 2 and not is_traced(self)

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.theta, self.cov.dtype, batched=self.cov.ndim - 2)

    def _single(self, method: str) -> Self:
        if self.cov.ndim > 2:
            raise ValueError(
                f"`{method}` takes one result, and this is a batch. Call it inside jax.vmap, or "
                "pick one with jax.tree.map(lambda x: x[i], batch)."
            )
        return self

    def _restrictions(self, restriction: ArrayLike, value: PyTree) -> tuple[Array, Scalar]:
        """The R and r of a hypothesis R·θ − r = value."""
        if isinstance(restriction, list | tuple) and any(
            isinstance(one, str) and "=" in one and one not in self for one in restriction
        ):
            restriction = ", ".join(restriction)
        if not isinstance(restriction, str) or restriction in self:
            return contrasts.as_matrix(restriction, self.names), 0
        matrix, constant = contrasts.read_restrictions(restriction, self.names)
        is_single = ~constant.any() | xp.all(as_numbers(value) == 0)
        insist(
            is_single,
            lambda: ValueError(f"{restriction!r} gives its own values, so takes no `value`."),
        )
        return matrix, constant

    def _linearised(self, theta: PyTree, slopes: Array, names: Sequence[str]) -> "Inference":
        """The inference for a function of θ with this value and Jacobian."""
        cov, reference, own = self._cov_of(slopes), self._reference.of(slopes), self._factored
        df = reference.df
        kept = ("n", "n_clusters", "residual", "correction", "lags", "remarks")
        return Inference(
            theta=theta,
            cov=on_device(cov, self.cov.dtype),
            names=names,
            df=xp.where(xp.isnan(cov.diagonal()), np.nan, df) if np.ndim(df) else df,
            _own_reference=self._own_reference and reference,
            _factored=own and own._replace(basis=slopes @ own.basis),
            **{name: getattr(self, name) for name in kept},
        )

    def _cov_of(self, matrix: Array) -> Array:
        """The covariance of matrix·θ."""
        eps, cov = epsilon(self.cov), in_float64(self.cov)
        if self._factored is None:
            return transformed(matrix, cov, eps)
        basis, inner = in_float64(self._factored)
        unknown = xp.any((matrix != 0) & xp.isnan(cov.diagonal()), axis=1)
        return without(transformed(matrix @ basis, inner, eps), unknown)

    def _shaped(self, flat: Array) -> PyTree:
        return self._layout.unflatten(flat.astype(self.cov.dtype))

    def _flat(self) -> Array:
        leaves = in_float64(jax.tree.leaves(self.theta))
        rows = [leaf.reshape(*self.cov.shape[:-2], -1) for leaf in leaves]
        return xp.concatenate(rows, axis=-1)

    @property
    def _reference(self) -> Student:
        df, batched = in_float64(self.df), self.cov.ndim - 2
        if not batched:
            return self._own_reference or Student(df)
        return Student(xp.expand_dims(df, -1) if np.ndim(df) == batched else df)

    @precisely
    def _stderr(self) -> Array:
        return in_float64(on_host(self.cov).diagonal(axis1=-2, axis2=-1)) ** 0.5

    @precisely
    def _z(self) -> Array:
        return self._flat() / self._stderr()

    @precisely
    def _pvalue(self) -> Array:
        return self._reference.pvalues(self._flat(), self._stderr())

    @precisely
    def _ends(self, level: float) -> tuple[Array, Array]:
        below, above = self._reference.reach(level, self._stderr())
        return self._flat() - below, self._flat() + above

    @precisely
    def _estimates(self, exponentiate: bool) -> tuple[Array, Array]:
        """θ or exp(θ), with standard errors."""
        if not exponentiate:
            return self._flat(), self._stderr()
        return np.exp(self._flat()), np.exp(self._flat()) * self._stderr()

    @precisely
    def _columns(self, level: float, exponentiate: bool) -> dict[str, np.ndarray]:
        ends = self._single("summary")._ends(level)
        lower, upper = np.exp(ends) if exponentiate else ends
        estimate, stderr = self._estimates(exponentiate)
        columns = {
            "exp(estimate)" if exponentiate else "estimate": estimate,
            "std err": stderr,
            "z" if self.df is None else "t": self._z(),
            "p": self._pvalue(),
            f"{50 - 50 * level:.6g}%": lower,
            f"{50 + 50 * level:.6g}%": upper,
        }
        return columns | {"df": np.asarray(self.df)} if np.ndim(self.df) else columns

    def _summary(
        self, level: float = 0.95, exponentiate: bool = False, most: int | None = None
    ) -> Summary:
        """At `most` so many rows are written out."""
        columns, names, title = self._columns(level, exponentiate), self.names[:most], self._title()
        notes = [*[_EXPONENTIATED] * bool(exponentiate), *self._notes()]
        if hidden := len(self.names) - len(names):
            notes.insert(0, f"… and {hidden:,} more: see .summary()")
        rows = [["", *columns]] + [
            [name, *(_number(label, values[i]) for label, values in columns.items())]
            for i, name in enumerate(names)
        ]
        summary = Summary("\n".join([title, *aligned(rows), *notes]))
        summary.markup = as_html(title, rows, notes)
        return summary

    def _report(self, name: str) -> PyTree:
        """For a table: what only a result that knows its model has. See `estimation/reports.py`."""
        return None

    def _title(self) -> str:
        parts = [f"{float(self.n):,.12g} observation{'s' * bool(self.n != 1)}"]
        if self.n_clusters:
            parts.append(" × ".join(f"{int(count):,}" for count in self.n_clusters) + " clusters")
        if self.lags is not None:
            parts.append(f"Newey–West with {self.lags} lag{'s' * (self.lags != 1)}")
        parts.append(f"{self.correction} covariance")
        return ", ".join([*parts, self._reference.name])

    @precisely
    def _notes(self) -> Remarks:
        notes, cov = [], in_float64(self.cov)
        if not (self.remarks or np.isfinite(cov).all()):
            which = " for some parameters" * bool(np.isfinite(cov).any())
            cure = "Call again outside jit and vmap to see why."
            return warning(f"there is no covariance{which}. {cure}")
        fewest = min(map(int, self.n_clusters), default=_FEW_CLUSTERS)
        if fewest < _FEW_CLUSTERS and not (self._own_reference or np.ndim(self.df)):
            cure = ' correction="auto" allows for that.' * (self.correction == "HC0")
            notes.append(f"Warning: {fewest} clusters are few, so intervals may be narrow.{cure}")
        if len(self.n_clusters) > 1 and least_eigenvalue(cov) < -1e-5:
            notes.append("Warning: some contrasts have a negative variance. See `repair=True`.")
        if self.residual is not None and (residual := float(self.residual)) > 0.1:
            notes.append(f"θ is about {residual:.2g} standard errors from the sample root.")
        return Remarks(self.remarks) + notes
