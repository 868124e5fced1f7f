"""Models that see a row only through a linear predictor η = offset + intercept + x·β."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import as_numbers, known, surely
from jaxroot.core.layout import HasTheta, Layout, theta_of
from jaxroot.core.members import surely_all
from jaxroot.core.pytrees import static
from jaxroot.data import sparse
from jaxroot.data.tables.frames import Coded, check_same_index, column_names, only_labels
from jaxroot.data.tables.table import as_array, is_typed_out
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.parameters import Names
from jaxroot.equations.penalty import Shrinkable
from jaxroot.models.forms import Form


@dataclass(frozen=True)
class LinearModel(Shrinkable):
    """The mean of `loss(η, y)` plus (l2/2)·‖β‖² + l1·‖β‖₁, on data (X, y) or (X, y, offset).

    `l2` may have an entry for each column of X, which makes its term ½·Σ l2ⱼ·βⱼ².
    A subclass gives `score` = −∂loss/∂η and `loss`, and may check its responses in `recode`.
    """

    _: KW_ONLY
    l2: Array = 0.0
    intercept: bool = static(False)
    l1: Array = None  # None for no penalty, which a trace can tell from a traced zero

    form: ClassVar[Form] = Form()

    def __post_init__(self) -> None:
        if np.ndim(self.l1):
            raise ValueError(f"`l1` must be one number, not {self.l1}. For many, use lasso_path.")
        l1 = None if self.l1 is None else _checked_penalty(self.l1, "l1")
        object.__setattr__(self, "l1", None if l1 is None or surely(l1 == 0) else l1)
        object.__setattr__(self, "l2", _checked_penalty(self.l2, "l2"))

    def score(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    def loss(self, eta: Array, y: Array) -> Array | None:
        return None

    def recode(self, y: Array, whole: bool) -> PyTree:
        """Check a vector of responses, and return it as `score` wants it."""
        return y

    @property
    def outputs(self) -> tuple[Any, ...] | None:
        """Labels for the columns of θ, if η is a vector."""
        return None

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array | None]:
        eta = self._eta(row, theta)
        return self._penalised(row, theta, self.score(eta, row[1]), self.loss(eta, row[1]))

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        return self.checked_rows(rows, lambda y: self.recode(as_vector(y, "y"), whole))

    def checked_rows(self, rows: PyTree, recode: Callable[[Array], Array]) -> PyTree:
        if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
            raise TypeError("A built-in model takes its data as (X, y) or (X, y, offset).")
        X, y, *offset = rows
        if X.ndim > 2:
            raise ValueError(f"X must be a matrix, but has shape {X.shape}.")
        if isinstance(X, Coded):
            raise only_labels("X")
        offset = [o if self.outputs and o.ndim == 2 else as_vector(o, "The offset") for o in offset]
        parts = [X, recode(y), *offset]
        return rows._make(parts) if hasattr(rows, "_make") else type(rows)(parts)

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        if row is None:
            raise TypeError("A built-in model needs data: (X, y) or (X, y, offset).")
        if np.shape(self.l2) not in [(), (row[0].size,)]:
            raise ValueError(
                f"`l2` has {len(self.l2)} entries, but X has {row[0].size} columns. Give one "
                "number, or one for each column; the intercept takes none."
            )
        if theta is None:
            return np.zeros(self._shape(row[0].size))
        return self._checked(theta, row[0].size)

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        outputs = (self.outputs,) if self.outputs else ()
        slopes = (
            ("", (columns[0], *outputs)) if columns[0] else ("x", (range(row[0].size), *outputs))
        )
        return Names((("", (("intercept",), *outputs)),) * self.intercept + (slopes,))

    def without_l1(self) -> Model:
        return replace(self, l1=0.0)

    def slopes(self, layout: Layout) -> slice:
        return slice(self.intercept * len(self.outputs or [0]), None)

    def has_unique_root(self) -> bool:
        return surely_all(lambda l2: l2 > 0, self.l2)

    def on_columns(self, kept: Array, width: int) -> Model:
        if not np.ndim(self.l2):
            return self
        return replace(self, l2=np.pad(self.l2[kept], (0, width - len(kept)), constant_values=1))

    def first_slope(self) -> int | None:
        is_even = np.ndim(self.l2) == 0 and surely(self.l2 > 0)
        return int(self.intercept) if is_even else None

    def structure(self, layout: Layout) -> Structure:
        restart = Partial(LinearModel._without_offset, self)
        return Structure(restart=restart, unique=self.has_unique_root())

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η for each row of X. `theta` may be a `Solution`."""
        check_same_index([X, offset])
        given, X = X, as_array(X, "X")
        X = X[:, None] if X.ndim == 1 else X
        if isinstance(theta, HasTheta):
            self._check_columns(getattr(theta, "names", ()), given)
            theta = theta_of(theta)
        theta = self._checked(theta, X.shape[1])
        beta = theta[int(self.intercept) :]
        if scipy.sparse.issparse(X):
            eta = sparse.times(X, beta)
        else:
            X = xp.asarray(X, jnp.result_type(beta, float))
            eta = jnp.matmul(X, beta, precision="highest")
        if offset is None:
            return self._shift(eta, theta)
        offset = jnp.asarray(as_array(offset, "offset"))
        if len(offset) != len(eta):
            raise ValueError(f"The offset has {len(offset)} rows, but X has {len(eta)}.")
        return self._shift(eta, theta, offset.reshape(len(eta), *[-1] * (eta.ndim - 1)))

    def _penalised(
        self, row: PyTree, theta: Array, score: Array, loss: Array | None
    ) -> tuple[Array, Array | None]:
        self.refuse_l1()
        x, beta = jnp.atleast_1d(row[0]).astype(theta.dtype), theta[int(self.intercept) :]
        l2 = self.l2[:, None] if np.ndim(self.l2) and self.outputs else self.l2
        gradient, penalty = ridge(l2, beta)
        value = (jnp.outer(x, score) if self.outputs else x * score) - gradient
        value = jnp.concatenate([score[None], value]) if self.intercept else value
        return value, None if loss is None else loss + penalty

    def _without_offset(self, row: PyTree, theta: Array) -> tuple[Array, ...]:
        """Least squares for the θ that cancels the offset, which may overflow a link at zero."""
        if len(row) < 3:
            return ()
        eta = self._eta(row, theta).astype(theta.dtype)
        value, loss = self._penalised(row, theta, -eta, jnp.sum(eta**2) / 2)
        return value.ravel().astype(theta.dtype), jnp.asarray(loss, theta.dtype)

    def _eta(self, row: PyTree, theta: Array) -> Array:
        x, _, *offset = row
        x = jnp.atleast_1d(x).astype(theta.dtype)
        return self._shift(x @ theta[int(self.intercept) :], theta, *offset)

    def _shift(self, eta: Array, theta: Array, offset: Array = None) -> Array:
        eta = eta + theta[0] if self.intercept else eta
        return eta if offset is None else eta + offset

    def _shape(self, width: int) -> tuple[int, ...]:
        return (width + self.intercept, *([len(self.outputs)] if self.outputs else []))

    def _checked(self, theta: PyTree, width: int) -> PyTree:
        if is_typed_out(theta) or not isinstance(theta, jax.Array):
            theta = as_numbers(theta)
        if theta.shape != self._shape(width):
            raise ValueError(
                f"X has {width} columns, so θ must have shape {self._shape(width)}, not "
                f"{theta.shape}. For LIBSVM files, `n_features=` gives them all the same width."
            )
        return theta

    def _check_columns(self, fitted: Sequence[str], X: Array) -> None:
        """Refuse a frame whose columns are not those that the fit was named after."""
        columns = column_names(X) if len(getattr(X, "shape", ())) == 2 else None
        if not columns or not fitted or fitted[-1].startswith(("x[", "theta[")):
            return
        given = list(self.names([np.empty(len(columns))], [columns]))
        if given != list(fitted):
            fault = "in another order" if sorted(given) == sorted(fitted) else "under other names"
            raise ValueError(
                f"X has the columns {columns}, but the fit has its parameters {fault}: "
                f"{tuple(fitted)}. To match them by position, pass an array."
            )


def ridge(l2: Array, slopes: Array) -> tuple[Array, Array]:
    """The gradient and the value of ½·Σ l2ⱼ·βⱼ²."""
    gradient = jnp.asarray(l2, slopes.dtype) * slopes
    return gradient, jnp.sum(gradient * slopes) / 2


def _checked_penalty(given: Array, name: str) -> Array:
    """One number, or a copy of a vector."""
    if hasattr(given, "keys"):
        raise TypeError(
            f"`{name}` is matched to X's columns by position, so give an array, not labels."
        )
    values = as_numbers(given)
    if values.ndim > 1 or values.dtype.kind not in "fiub":
        raise ValueError(
            f"`{name}` must be one number, or one for each column of X, not {given!r}."
        )
    if known(values) is None:  # it cannot be refused, so spoils the result
        is_fine = surely_all(lambda x: x >= 0, values)
        return values if is_fine else jnp.where(values < 0, jnp.nan, values)
    for place in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
        found = f"its entry {place} is {values[place]}" if values.ndim else f"it is {given}"
        raise ValueError(f"`{name}` must be finite and not negative, but {found}.")
    return values.astype(float) if values.ndim else float(values)


def as_vector(values: Array, what: str) -> PyTree:
    if scipy.sparse.issparse(values) or values.shape[1:] not in [(), (1,)]:
        raise ValueError(f"{what} must be one value for each row, but has shape {values.shape}.")
    return values if values.ndim == 1 else values.reshape(-1)


@dataclass(frozen=True)
class Relative(Shrinkable):
    """A regression that compares rows with each other, so that any intercept drops out.

    θ is the slopes. A subclass gives `with_loss` by way of `penalised`, and `x_of`.
    """

    _: KW_ONLY
    l1: Array = None
    l2: Array = 0.0

    def x_of(self, unit: PyTree) -> Array:
        """Something as large as a row of X, from the shapes of what H sees."""
        raise NotImplementedError

    def penalised(self, theta: Array, value: Array, loss: Array) -> tuple[Array, Array]:
        self.refuse_l1()
        gradient, penalty = ridge(self.l2, theta)
        return value - gradient, loss + penalty

    def complete(self, unit: PyTree, theta: PyTree) -> PyTree:
        return LinearModel(l2=self.l2).complete((self.x_of(unit),), theta)

    def names(self, unit: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        return LinearModel().names((self.x_of(unit),), columns)

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=LinearModel(l2=self.l2).has_unique_root(), jumps=False)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def without_l1(self) -> Model:
        return replace(self, l1=None)

    def slopes(self, layout: Layout) -> slice:
        return slice(0, None)

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η = x·θ + offset for each row of X. Only its differences mean anything."""
        return LinearModel().linear_predictor(theta, X, offset)
