"""`Survey`, `CrossFitted` and `Predicted`: a table with what `estimate` must know of it.

They wrap one another in any order, and the outermost carries it all.
"""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.designs.columns import as_table, joined
from jaxroot.estimation.designs.learning import Learners, Learnt
from jaxroot.estimation.designs.predicted import Guesses
from jaxroot.estimation.designs.survey import Sampling
from jaxroot.estimation.formulas.frame import count_rows
from jaxroot.estimation.reading import callers_scope
from jaxroot.estimation.sample import Annotated, NameOrArray


class Wrapper(Annotated):
    """What the three have in common."""

    _plain: PyTree
    _sampling: Sampling | None = None
    _learners: Learners | None = None
    _learnt: Learnt | None = None
    _guesses: Guesses | None = None
    _kinds: tuple[str, ...] = ()

    def __init__(self, table: PyTree) -> None:
        vars(self).update(
            vars(table) if isinstance(table, Wrapper) else {"_plain": as_table(table)}
        )
        if (kind := type(self).__name__) in self._kinds:
            raise TypeError(f"This table is in a {kind} already. Give one {kind} all the columns.")
        self._kinds = kind, *self._kinds

    @property
    def table(self) -> PyTree:
        """The table, with any learnt columns: a pandas DataFrame if it was one, or else a dict."""
        return joined(self._plain, self._learnt.columns if self._learnt else {})

    def __repr__(self) -> str:
        return f"{'('.join(self._kinds)}({count_rows(self._plain):,} rows{')' * len(self._kinds)}"

    def _learn(self) -> None:
        if self._learners:
            given = (self._sampling.units, self._sampling.weights) if self._sampling else ()
            self._learnt = self._learners.fit(self._plain, *given)


class Survey(Wrapper):
    """A table from a complex survey, for `estimate` or `gmm`, which then give design-based errors.

    Each argument is the name of a column, or an array with a value for each row.

    Args:
        table: A pandas, polars or Arrow table, or a dict of columns.
        weights: Sampling weights. By default those that `fpc` implies, or else equal ones.
        strata: Each row's stratum.
        psu: Each row's primary sampling unit, whose ids may repeat in other strata. By default
            each row is one.
        fpc: The number of primary units in the stratum's population, or the share that was sampled.
        replicates: A list of the columns of replicate weights, in place of the last three.
        scale: What the replicates' squared deviations are multiplied by: a number, or one for each.
        subset: True in the rows of the domain to analyse. The others still count in the design.

    >>> table = {"y": [1, 3, 10, 14], "region": list("aabb"), "w": [1, 1, 3, 3]}
    >>> survey = jaxroot.Survey(table, weights="w", strata="region")
    >>> fit = jaxroot.estimate(jaxroot.models.least_squares(), survey, formula="y ~ 1")
    >>> print(fit.theta, fit.stderr.round(3), fit.df)
    [9.5] [1.521] 2.0
    """

    def __init__(
        self,
        table: PyTree,
        *,
        weights: NameOrArray | None = None,
        strata: NameOrArray | None = None,
        psu: NameOrArray | None = None,
        fpc: NameOrArray | None = None,
        replicates: Sequence[str] | None = None,
        scale: ArrayLike | None = None,
        subset: NameOrArray | None = None,
    ) -> None:
        super().__init__(table)
        given = {"weights": weights, "strata": strata, "psu": psu, "fpc": fpc, "subset": subset}
        self._sampling = Sampling.of(self._plain, given, replicates, scale)
        self._learn()


class CrossFitted(Wrapper):
    """A table with further columns, each predicted by a learner that never saw the row's fold.

    `estimate` checks that H is orthogonal to each of them, and gives no standard error to a
    parameter for which it is not. With no columns, this sets the folds for `models.aipw`.

    Args:
        table: As for `Survey`.
        folds: How many folds to draw at random, or the column that has each row's fold.
        seed: For the folds, and for any learner that has no `random_state`.
        clusters: A column of ids whose rows stay in one fold. `estimate` clusters by it too.
        **columns: `name=(learner, "y ~ a + b")`, with a scikit-learn regressor or classifier,
            adds the column `name`: the mean of y given a and b. A third item, a column of flags,
            picks the rows to learn from. Every row is predicted all the same.
    """

    def __init__(
        self,
        table: PyTree,
        *,
        folds: int | NameOrArray = 5,
        seed: int = 0,
        clusters: NameOrArray | None = None,
        **columns: tuple[PyTree, ...],
    ) -> None:
        super().__init__(table)
        self._learners = Learners.of(self._plain, folds, seed, clusters, columns, callers_scope())
        self._learn()


class Predicted(Wrapper):
    """A table in which a model has guessed a column in every row, and a random few were checked.

    `estimate` corrects the fit on the checked rows by what the guesses show of the others. It is
    valid however biased they are, for an outcome or a regressor.

    Args:
        table: As for `Survey`.
        probability: A column with each row's chance of being checked, if those differ.
        **columns: `y="guess"` says that the column y is missing except in the checked rows, and
            that the column guess predicts it in all.
    """

    def __init__(
        self, table: PyTree, *, probability: NameOrArray | None = None, **columns: str
    ) -> None:
        super().__init__(table)
        self._guesses = Guesses.of(self.table, columns, probability)
