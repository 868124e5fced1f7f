"""Absorbed rows that are concrete, so can be refused with a reason where a program gives NaN."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxroot.absorbed.levels import dummies_for, orthonormal
from jaxroot.absorbed.projection import Projection, blocks, over_rows
from jaxroot.absorbed.rows import AbsorbedRows, absorb, is_linear, named, table_of
from jaxroot.core.arrays import Array, is_numpy, or_one, xp
from jaxroot.core.checks import check_finite
from jaxroot.core.control import add_up, insist, surely
from jaxroot.data.memory import fits_in_one_piece
from jaxroot.data.tables.table import Table
from jaxroot.equations.base import Model
from jaxroot.equations.names import listed
from jaxroot.inference.algebra import sum_of_squares, triangle
from jaxroot.inference.remarks import Remarks, warning
from jaxroot.models import families
from jaxroot.models.generalised import GLM
from jaxroot.models.instruments import TwoStage

_FEW_ROWS = 50  # in a level. A logit's slopes are too large by about one part in so many.


class CheckedRows(AbsorbedRows):
    @classmethod
    def of(cls, model: Model, given: Table, ids: Mapping[str, Array]) -> "CheckedRows":
        """On an accelerator if it has room. They know exactly which rows and levels are kept."""
        on_device, schema = fits_in_one_piece(given), given.schema
        present = True if given.count is None else np.asarray(given.count) > 0
        given = given.map(jnp.asarray if on_device else np.asarray)
        for leaf, label, columns in zip(given.leaves, schema.labels, schema.columns, strict=True):
            check_finite(leaf, label, columns, present)
        rows = absorb(model, given, ids, on_device)

        table = rows.table
        if isinstance(model, TwoStage):
            table = _with_usable_instruments(rows, schema.columns[2])
        counted = replace(rows.counted, possible=rows.counted.kept, remarks=_remarks(rows))
        if rows.dropped.any():
            counted = replace(counted, factors=orthonormal(counted.factors, counted.kept))
        else:
            table = replace(table, count=given.count)
        return cls(**vars(with_rows_to_spare(replace(rows, table=table, counted=counted))))

    def equation(self, given: Model) -> Model:
        """Refuse columns that the effects absorb, which in a program are zeros."""

        def refusal(lost: str) -> ValueError:
            factors, X = self.counted.factors, self.table.leaves[0]
            how = "a sum of terms that are each constant" if factors[1:] else "constant"
            hint = " If the columns are only nearly collinear, centre them or use float64."
            return ValueError(
                f"No coefficient can be estimated for {lost}, which is {how} within every group "
                f"of {named(factors)}, so the effects absorb it. Leave it out of X, as you should "
                "an intercept; or absorb coarser groups." + hint * (X.dtype == np.float32)
            )

        names = self.model.names(self.table.schema.row[:2], self.table.schema.columns) or ()
        if (empty := np.isinf(self.noises[0])).any():
            raise refusal(listed(names, 1.0 * empty))
        if surely(~xp.all(getattr(given, "l2", 0) > 0)) and self._lost is not None:
            raise refusal(f"a combination of {listed(names, self._lost**2)}")
        return super().equation(given)

    @functools.cached_property
    def _lost(self) -> Array | None:
        """Any combination of what is left of the columns that is only rounding."""
        X, weight = self.within, self.counted.weight

        def scaled(run: slice) -> Iterator[np.ndarray]:
            return (X[rows] * np.sqrt(weight[rows, None]) for rows in blocks(run))

        if is_numpy(X):
            gram = add_up(over_rows(lambda run: add_up(x.T @ x for x in scaled(run)), *X.shape))
        else:
            gram = sum_of_squares(X, weight)
        norms = np.sqrt(or_one(gram.diagonal()))
        slight = max(1e-4, np.max(self.noises[0] / norms))
        if np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > slight**2:
            return None
        # The weakest combination may be nothing but the errors of separate projections.
        axis = np.linalg.svd(triangle(scaled(slice(0, len(X)))) / norms)[2][-1]
        weakest = X @ (axis / norms)[:, None]
        left = Projection(dummies_for(self.counted.factors, weight), weight).remove(weakest)[2]
        return axis if left[0] <= np.linalg.norm(axis / norms * self.noises[0]) else None


def with_rows_to_spare(rows: AbsorbedRows) -> AbsorbedRows:
    count, slopes, effects = rows.table.count, rows.table.leaves[0].shape[1], rows.counted.count(())
    n = len(rows.table) if count is None else count.sum()
    message = (
        "There are {:,.12g} observations for {:,} slopes and {:,} effects, so none shows the "
        "noise. Absorb fewer levels, and leave out any effect that is redundant given another."
    )
    insist(n > slopes + effects, lambda: ValueError(message.format(n, slopes, effects)))
    return rows


def _with_usable_instruments(rows: AbsorbedRows, names: Sequence[str] | None) -> Table:
    """Less those that the effects absorb, which a program keeps as zeros."""
    table, empty = rows.table, np.isinf(rows.noises[2])
    (X, y, Z), labels = table.leaves, np.array(names or [f"z[{i}]" for i in range(len(empty))])
    if empty.any() and np.sum(~empty) < X.shape[1]:
        raise ValueError(
            f"The effects absorb {', '.join(labels[empty])}, which leaves fewer instruments than "
            "regressors. An instrument must vary within the groups."
        )
    columns = {0: table.schema.columns[0], 2: tuple(labels[~empty].tolist())}
    return table_of([X, y, Z[:, ~empty] if empty.any() else Z], table.count, table, columns)


def _remarks(rows: AbsorbedRows) -> Remarks:
    model, kept = rows.model, rows.counted.kept
    sizes = {factor.name: int(factor.used(kept).sum()) for factor in rows.counted.factors}
    listed = ", ".join(f"{name} ({n:,} levels)" for name, n in sizes.items())
    remarks = Remarks.on("absorbed", f"Absorbed: {listed}.")
    reasons = "alone in a level", "whose outcome the effects predict perfectly"
    for reason, lost in zip(reasons, (rows.alone, rows.dropped & ~rows.alone), strict=True):
        if count := int(lost.sum()):
            remarks += Remarks.on("dropped", f"Dropped {count:,} row{'s' * (count > 1)} {reason}.")
    is_biased = not is_linear(model)  # by the problem of incidental parameters
    if isinstance(model, GLM) and model.link == model.family.canonical:
        is_biased = not issubclass(model.family, families.Gaussian | families.Poisson)
    if is_biased and (each := kept.sum() / max(sizes.values())) < _FEW_ROWS:
        remarks += warning(
            f"with {each:.1f} rows a level, the noise in the effects can bias this "
            "model's slopes by more than their standard errors. Least squares, Poisson and "
            "conditional logistic regression have no such bias."
        )
    return remarks
