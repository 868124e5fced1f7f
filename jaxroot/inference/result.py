"""An estimate with its covariance, and all that follows from the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxroot import extras
from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import in_float64, known, on_device
from jaxroot.core.floats import epsilon
from jaxroot.core.layout import Estimate, Layout
from jaxroot.core.programs import precisely
from jaxroot.core.pytrees import static
from jaxroot.equations.parameters import names_of
from jaxroot.inference import contrasts
from jaxroot.inference.algebra import least_eigenvalue, transformed
from jaxroot.inference.contrasts import WaldTest
from jaxroot.inference.distributions import critical_value, upper_tail
from jaxroot.inference.table import Summary, Table

_FEW_CLUSTERS = 30
_SHOWN = 30


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Inference(Estimate):
    """An estimate and how certain it is. It serves wherever a θ does.

    Attributes:
        theta: The estimate.
        cov: The covariance of the estimate (so V/n), in `ravel_pytree` order.
        n: The number of observations: rows, or the sum of their frequency weights.
        df: The degrees of freedom of t intervals and p values; None where they are normal.
        n_clusters: The number of clusters in each way of clustering.
        residual: The distance of θ from the sample root, in standard errors, if H is smooth.
        names: The parameters' names, in `ravel_pytree` order.
        correction: Which covariance this is.
        lags: The number of Newey–West lags, or None.
        remarks: Warnings about the fit, which the summary shows.
    """

    theta: PyTree
    cov: Array
    n: Array
    df: Array = None
    n_clusters: tuple[Array, ...] = ()
    residual: Array = None
    names: Sequence[str] = static()
    correction: str = static()
    lags: int | None = static(None)
    remarks: tuple[str, ...] = static(())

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
    def band(
        self, level: float = 0.95, *, key: Array = None, draws: int = 100_000
    ) -> tuple[PyTree, PyTree]:
        """The (lower, upper) ends of sup-t intervals, which cover all the parameters at once.

        The critical value is simulated, from a fixed seed unless there is a `key`.
        """
        cov, df = self._single("band").cov, self.df
        half = in_float64(contrasts.sup_t(cov, df, level, key, draws)) * self._stderr()
        return self._shaped(self._flat() - half), self._shaped(self._flat() + half)

    @precisely
    def delta(self, function: Callable[[PyTree], PyTree]) -> "Inference":
        """The inference for `function(θ)`, which may return any pytree, by the delta method."""
        value, slopes = contrasts.linearised(function, self._single("delta").theta)
        names = names_of(Layout.of(value, self.cov.dtype))
        cov = transformed(in_float64(slopes), in_float64(self.cov), epsilon(self.cov))
        return self._derived(value, cov, names)

    @precisely
    def wald(self, restriction: Array = None, value: PyTree = 0.0) -> WaldTest:
        """Test the hypothesis that `restriction` equals `value`, in all its entries at once.

        Args:
            restriction: A function of θ; a list of parameters' names or flat positions; or a
                matrix R, for R·θ. By default, every parameter.
            value: One number, or one for each entry.
        """
        self._single("wald")
        if callable(restriction):
            return self.delta(restriction).wald(value=value)
        estimate, cov = self._flat(), in_float64(self.cov)
        if restriction is not None:
            matrix = contrasts.as_matrix(restriction, self.names)
            estimate, cov = matrix @ estimate, transformed(matrix, cov, epsilon(self.cov))
        return contrasts.wald(estimate, cov, value, in_float64(self.df), self.cov.dtype)

    def summary(self, level: float = 0.95) -> Summary:
        """A table of estimates, standard errors, tests and intervals, as a string."""
        return self._table(level).render()

    def to_frame(self, level: float = 0.95) -> PyTree:
        """The table as a pandas DataFrame, indexed by the parameters' names."""
        columns = self._table(level).columns.values()
        labels = ["estimate", "stderr", "z", "pvalue", "lower", "upper"]
        pandas = extras.require("pandas", "pandas")
        return pandas.DataFrame(dict(zip(labels, columns, strict=True)), index=list(self.names))

    def __repr__(self) -> str:
        if not self._is_printable:
            return f"{type(self).__name__}(theta={self.theta!r}, cov={self.cov!r})"
        return str(self._table(0.95).render(_SHOWN))

    def _repr_html_(self) -> str | None:
        return self._table(0.95).render(_SHOWN).markup if self._is_printable else None

    @property
    def _is_printable(self) -> bool:
        return getattr(self.cov, "ndim", 0) == 2 and known(self) is not None

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.theta, self.cov.dtype, batched=self.cov.ndim - 2)

    def _single(self, method: str) -> "Inference":
        if self.cov.ndim > 2:
            raise ValueError(
                f"`{method}` takes one result, and this is a batch. Call it inside jax.vmap, or "
                "pick one with jax.tree.map(lambda x: x[i], batch)."
            )
        return self

    def _derived(self, theta: PyTree, cov: Array, names: Sequence[str]) -> "Inference":
        kept = ("n", "df", "n_clusters", "residual", "correction", "lags", "remarks")
        same = {name: getattr(self, name) for name in kept}
        return Inference(theta=theta, cov=on_device(cov, self.cov.dtype), names=names, **same)

    def _shaped(self, flat: Array) -> PyTree:
        return self._layout.unflatten(flat.astype(self.cov.dtype))

    def _flat(self) -> PyTree:
        leaves = in_float64(jax.tree.leaves(self.theta))
        rows = [leaf.reshape(*self.cov.shape[:-2], -1) for leaf in leaves]
        return xp.concatenate(rows, axis=-1)

    def _df(self) -> PyTree:
        return None if self.df is None else in_float64(self.df)[..., None]

    @precisely
    def _stderr(self) -> PyTree:
        return in_float64(self.cov).diagonal(axis1=-2, axis2=-1) ** 0.5

    @precisely
    def _z(self) -> PyTree:
        return self._flat() / self._stderr()

    @precisely
    def _pvalue(self) -> PyTree:
        return upper_tail(self._z() ** 2, 1, self._df())

    def _ends(self, level: float) -> tuple[PyTree, PyTree]:
        half = critical_value(level, self._df()) * self._stderr()
        return self._flat() - half, self._flat() + half

    def _table(self, level: float) -> Table:
        lower, upper = self._single("summary")._ends(level)
        columns = {
            "estimate": self._flat(),
            "std err": self._stderr(),
            "z" if self.df is None else "t": self._z(),
            "p": self._pvalue(),
            f"{50 - 50 * level:.6g}%": lower,
            f"{50 + 50 * level:.6g}%": upper,
        }
        return Table(self._title(), self.names, columns, self._notes())

    def _title(self) -> str:
        parts = [f"{float(self.n):,.12g} observation{'s' * bool(self.n != 1)}"]
        if self.n_clusters:
            parts.append(" × ".join(f"{int(count):,}" for count in self.n_clusters) + " clusters")
        if self.lags is not None:
            parts.append(f"Newey–West with {self.lags} lag{'s' * (self.lags != 1)}")
        parts.append(f"{self.correction} covariance")
        law = "normal" if self.df is None else f"t with {float(self.df):,.12g} degrees of freedom"
        return ", ".join([*parts, law])

    @precisely
    def _notes(self) -> list[str]:
        notes, cov = list(self.remarks), in_float64(self.cov)
        if not (notes or np.isfinite(cov).all()):
            which = " for some parameters" * bool(np.isfinite(cov).any())
            cure = "Call again outside jit and vmap to see why."
            return [f"Warning: there is no covariance{which}. {cure}"]
        if self.n_clusters and (fewest := min(map(int, self.n_clusters))) < _FEW_CLUSTERS:
            cure = "" if self.correction not in ("HC0", "HC1") else ' correction="HC3" is safer.'
            notes.append(f"Warning: {fewest} clusters are few, so intervals may be narrow.{cure}")
        if len(self.n_clusters) > 1 and least_eigenvalue(cov) < -1e-5:
            notes.append("Warning: some contrasts have a negative variance. See `repair=True`.")
        if self.residual is not None and (residual := float(self.residual)) > 0.1:
            notes.append(f"θ is about {residual:.2g} standard errors from the sample root.")
        return notes
