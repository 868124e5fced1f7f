"""Regressions: models that see a row only through η = offset + intercept + x·β."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, xp
from jaxroot.core.control import as_numbers, known, surely
from jaxroot.core.members import surely_all
from jaxroot.core.pytrees import HasTheta, Layout, static, theta_of
from jaxroot.data.sparse import is_sparse, times
from jaxroot.data.tables.frames import Coded, check_same_index, column_names, only_labels
from jaxroot.data.tables.table import as_array, is_typed_out
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.estimable import BuiltIn, Encoded, LogLikelihood, MeanForm
from jaxroot.equations.model import Shrinkable
from jaxroot.equations.names import Names
from jaxroot.equations.parts import Selectable
from jaxroot.models.checks import as_vector, average, checked_penalty, like
from jaxroot.models.families import LINKS, Family

_LARGEST_LOG = 50  # no count or rate is e to this power


@dataclass(frozen=True)
class Regression(BuiltIn, Selectable):
    """On data (X, y) or (X, y, offset). θ is an array, or a dict of "coef" and the `extras`."""

    _: KW_ONLY
    intercept: bool = static(False)

    link = "identity"
    extras: ClassVar[tuple[str, ...]] = ()  # they sort after "coef", so follow it in a table
    # The one of those on which the mean depends, and the link on whose scale it has its intervals.
    mean_needs: ClassVar[str | None] = None
    interval_scale: ClassVar[str | None] = None
    errors: ClassVar[Any] = None  # if y is a time, the `ErrorDistribution` of its log

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
            raise TypeError("A built-in model takes its data as (X, y) or (X, y, offset).")
        X, y, *offset = rows
        if X.ndim > 2:
            raise ValueError(f"X must be a matrix, but has shape {X.shape}.")
        if isinstance(X, Coded):
            raise only_labels("X")
        offset = [o if self.outputs and o.ndim == 2 else as_vector(o, "The offset") for o in offset]
        y = self.recode(y, whole)
        if known(y) is None:
            y = self.spoil(y, whole)
        elif y.dtype.kind in "biuf" or self.outcome == "events":  # other text is refused later
            self.check(y, whole)
        return like(rows, [X, y, *offset])

    def recode(self, y: Array, whole: bool) -> Array:
        """The responses as H wants them."""
        return as_vector(y, "y")

    def check(self, y: Array, whole: bool) -> None:
        """Refuse responses that are impossible, or that as a `whole` determine no root."""

    def spoil(self, y: Array, whole: bool) -> Array:
        """Traced responses cannot be refused, so an impossible one must make H NaN."""
        return y

    def by_name(self, rows: PyTree) -> Mapping[str, Array]:
        parts = zip(("X", "y", "offset"), rows, strict=False)
        return rows if isinstance(rows, Mapping) else dict(parts)

    def n_columns(self, unit: PyTree) -> int:
        """The columns of X, from the shapes of what H sees."""
        return self.by_name(unit)["X"].size

    def shapes(self, unit: PyTree) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.extras, ())

    def labels(self, unit: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        """The names of the parameters that follow the coefficients."""
        return self.extras

    def complete(self, unit: PyTree, theta: PyTree) -> PyTree:
        if unit is None:
            raise TypeError("A built-in model needs data: (X, y) or (X, y, offset).")
        width, own = self.n_columns(unit), self.shapes(unit)
        if not own:
            return np.zeros(self._shape(width)) if theta is None else self.coef(theta, width)
        shapes = {"coef": self._shape(width)} | own
        if theta is None:
            return {name: np.zeros(shape) for name, shape in shapes.items()}
        if isinstance(theta, Mapping) and theta.keys() == shapes.keys():
            extras = {name: as_numbers(theta[name]) for name in own}
            if {name: value.shape for name, value in extras.items()} == own:
                return {"coef": self.coef(theta, width)} | extras
        raise ValueError(f"θ must be a dict with the shapes {shapes}.")

    def coef(self, theta: PyTree, width: int) -> Array:
        """The intercept and slopes in a user's θ, for an X of this width."""
        coef = theta["coef"] if self.extras else theta
        coef = as_numbers(coef) if is_typed_out(coef) or not isinstance(coef, jax.Array) else coef
        if coef.shape != self._shape(width):
            raise ValueError(
                f"X has {width} columns, so θ must have shape {self._shape(width)}, not "
                f"{coef.shape}. For LIBSVM files, `n_features=` gives them all the same width."
            )
        return coef

    def names(self, unit: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        names = self.coef_names(self.n_columns(unit), columns[0])
        return (*names, *labels) if (labels := self.labels(unit, columns)) else names

    def coef_names(self, width: int, columns: Sequence[str] | None) -> Names:
        outputs = (self.outputs,) if self.outputs else ()
        slopes = ("", (columns, *outputs)) if columns else ("x", (range(width), *outputs))
        return Names((("", (("intercept",), *outputs)),) * self.intercept + (slopes,))

    def eta(self, row: PyTree, coef: Array) -> Array:
        """Of a row (x, y) or (x, y, offset)."""
        x, _, *offset = row
        x = jnp.atleast_1d(x).astype(coef.dtype)
        return self.shifted(x @ coef[int(self.intercept) :], coef, *offset)

    def shifted(self, product: Array, coef: Array, offset: Array | None = None) -> Array:
        """η, from x·β."""
        eta = product + coef[0] if self.intercept else product
        return eta if offset is None else eta + offset

    def expected(self, eta: Array, extra: Scalar = 0.0) -> Array:
        """The mean of y. `extra` is the parameter that it `mean_needs`."""
        return LINKS[self.link].mean(eta)

    def linear_predictor(
        self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None
    ) -> Array:
        """η for each row of X. `theta` may be a `Solution`."""
        check_same_index([X, offset])
        given, X = X, as_array(X, "X")
        X = X[:, None] if X.ndim == 1 else X
        coef = self.coef(theta_of(theta), X.shape[1])
        if isinstance(theta, HasTheta) and len(getattr(given, "shape", ())) == 2:
            self._check_columns(getattr(theta, "names", ()), column_names(given))
        beta = coef[int(self.intercept) :]
        if is_sparse(X):
            eta = times(X, beta)
        else:
            eta = jnp.matmul(xp.asarray(X, jnp.result_type(beta, float)), beta, precision="highest")
        if offset is None:
            return self.shifted(eta, coef)
        offset = jnp.asarray(as_array(offset, "offset"))
        if len(offset) != len(eta):
            raise ValueError(f"The offset has {len(offset)} rows, but X has {len(eta)}.")
        return self.shifted(eta, coef, offset.reshape(len(eta), *[-1] * (eta.ndim - 1)))

    def predict(self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The fitted mean, or quantile, of y for each row of X."""
        eta = self.linear_predictor(theta, X, offset)
        return self.expected(eta, theta_of(theta)[self.mean_needs] if self.mean_needs else 0.0)

    @property
    def mean_name(self) -> str:
        """By which a saved fit finds `expected` again: see `means.py`."""
        return self.link

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        size = theta["coef"].size if self.extras else len(names)
        places = np.arange(size).reshape(-1, len(self.outputs or [None]))
        if self.mean_needs:
            coef, extras = places, np.arange(len(names))[-theta[self.mean_needs].size :]
            places = np.full((size + 1, 1 + len(extras)), -1)
            places[:-1, :1], places[-1, 1:] = coef, extras
        classes = (self.classes or range(places.shape[1])) if self.interval_scale == "logit" else ()
        return MeanForm(places, self.mean_name, self.intercept, tuple(classes))

    def with_intercept(self, intercept: bool) -> Self:
        return replace(self, intercept=intercept)

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        def sizes(unit: PyTree) -> Array:
            offset = self.by_name(unit[0] if "groups" in self.needs else unit).get("offset")
            offset = jnp.zeros(()) if offset is None else offset
            return jnp.stack([jnp.mean(offset), jnp.any(offset > _LARGEST_LOG)])

        if self.link != "log" or not (found := average(moments, sizes))[1] > 0:
            return None
        return (
            f"No root was found, with an offset whose mean is {found[0]:.3g}. It is added to the "
            "log of the mean of y, so give the log of an exposure or a population."
        )

    def _shape(self, width: int) -> tuple[int, ...]:
        return (width + self.intercept, *([len(self.outputs)] if self.outputs else []))

    def _check_columns(self, names: Sequence[str], columns: Sequence[str] | None) -> None:
        """Refuse a frame whose columns are not those that the fit was named after."""
        if not columns or not names:
            return
        given = list(self.coef_names(len(columns), columns))
        fitted = list(names[: len(given)])
        if given != fitted and not fitted[-1].startswith(("x[", "theta[")):
            fault = "in another order" if sorted(given) == sorted(fitted) else "under other names"
            raise ValueError(
                f"X has the columns {columns}, but the fit has its parameters {fault}: "
                f"{tuple(fitted)}. To match them by position, pass an array."
            )


@dataclass(frozen=True)
class Penalised(Regression, Shrinkable):
    """It adds (l2/2)·‖β‖² + l1·‖β‖₁ to the mean loss, for the slopes β.

    `l2` may have an entry for each column of X, which makes its term ½·Σ l2ⱼ·βⱼ².
    """

    _: KW_ONLY
    l2: Scalar = 0.0
    l1: Scalar | None = None  # None for no penalty, which a trace can tell from a traced zero

    def __post_init__(self) -> None:
        if np.ndim(self.l1):
            raise ValueError(f"`l1` must be one number, not {self.l1}. For many, use lasso_path.")
        l1 = None if self.l1 is None else checked_penalty(self.l1, "l1")
        object.__setattr__(self, "l1", None if l1 is None or surely(l1 == 0) else l1)
        object.__setattr__(self, "l2", checked_penalty(self.l2, "l2"))
        object.__setattr__(self, "intercept", bool(self.intercept))

    @property
    def is_penalised(self) -> bool:
        return self.l1 is not None or bool(np.any(self.l2))

    def ridge(self, coef: Array) -> tuple[Array, Array]:
        """The gradient of the l2 penalty in the slopes, and its value."""
        self.refuse_l1()
        beta = coef[int(self.intercept) :]
        l2 = jnp.asarray(self.l2, beta.dtype)
        gradient = (l2[:, None] if l2.ndim and self.outputs else l2) * beta
        return gradient, jnp.sum(gradient * beta) / 2

    def along(
        self, row: PyTree, coef: Array, score: Array, loss: Scalar = 0
    ) -> tuple[Array, Array]:
        """H and the loss, with the penalty, from a `score` that is −∂loss/∂η."""
        x, (gradient, penalty) = jnp.atleast_1d(row[0]).astype(coef.dtype), self.ridge(coef)
        value = (jnp.outer(x, score) if self.outputs else x * score) - gradient
        value = jnp.concatenate([score[None], value]) if self.intercept else value
        return value, loss + penalty

    def complete(self, unit: PyTree, theta: PyTree) -> PyTree:
        theta, width = super().complete(unit, theta), self.n_columns(unit)
        if np.shape(self.l2) not in [(), (width,)]:
            raise ValueError(
                f"`l2` has {np.size(self.l2)} entries, but X has {width} columns. Give one number, "
                "or one for each column; the intercept takes none."
            )
        return theta

    def without_l1(self) -> Model:
        return replace(self, l1=None)

    def slopes(self, layout: Layout) -> slice:
        stop = layout.shapes[0][0] if self.extras else None
        return slice(self.intercept * len(self.outputs or [0]), stop)

    def has_unique_root(self) -> bool:
        return surely_all(lambda l2: l2 > 0, self.l2)


@dataclass(frozen=True)
class LinearModel(Penalised):
    """θ is the coefficients alone. A subclass gives `score` = −∂loss/∂η, and `loss`."""

    @property
    def density(self) -> Family | None:
        """What turns the loss into a log density, if it is one."""
        return None

    def score(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    def loss(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array]:
        eta = self.eta(row, theta)
        return self.along(row, theta, self.score(eta, row[1]), self.loss(eta, row[1]))

    def mean(self, row: PyTree, theta: Array) -> Array:
        """Of y in one row, whose own y is not read."""
        return self.expected(self.eta(row, theta))

    def likelihood(self) -> Likelihood | None:
        return Likelihood(self.l2) if self.density else None

    def log_likelihood(
        self, theta: PyTree, data: Callable[[], PyTree], blocks: Iterable[tuple[Array, Encoded]]
    ) -> LogLikelihood | None:
        loss = Partial(type(self).loss, self)
        return self.density.fitted(loss, blocks) if self.density else None

    def on_columns(self, kept: Array, width: int) -> Model:
        if not np.ndim(self.l2):
            return self
        return replace(
            self, l2=np.pad(xp.take(self.l2, kept), (0, width - len(kept)), constant_values=1)
        )

    def first_slope(self) -> int | None:
        is_even = np.ndim(self.l2) == 0 and Penalised.has_unique_root(self)
        return int(self.intercept) if is_even else None

    def structure(self, layout: Layout) -> Structure:
        restart = Partial(LinearModel._without_offset, self)
        return Structure(restart=restart, unique=self.has_unique_root())

    def _without_offset(self, row: PyTree, theta: Array) -> tuple[Array, ...]:
        """Least squares for the θ that cancels the offset, which may overflow a link at zero."""
        if len(row) < 3:
            return ()
        eta = self.eta(row, theta).astype(theta.dtype)
        value, loss = self.along(row, theta, -eta, jnp.sum(eta**2) / 2)
        return value.ravel().astype(theta.dtype), jnp.asarray(loss, theta.dtype)
