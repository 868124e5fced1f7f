"""A design matrix, dense or sparse, as products of its factors' columns."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import formulaic
import numpy as np
import pandas as pd
import scipy.sparse
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from formulaic.utils.sentinels import UNSET

from jaxroot.core.arrays import Array, DType, PyTree, Scalar
from jaxroot.data.sparse import CSR
from jaxroot.data.tables.frames import check_one_spelling
from jaxroot.estimation.formulas.columns import Level, Values, as_level, levels_of, listing
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.rows import depends_on_other_rows
from jaxroot.estimation.formulas.syntax import Term

# A design is sparse if it has this many columns, and at most this share of a row is not zero.
_SPARSE_WIDTH, _SPARSE_SHARE = 200, 0.1


@dataclass(frozen=True, eq=False)
class Factor:
    expression: Expression
    levels: tuple[Level, ...] | None  # None for numbers

    def encode(self, frame: Frame) -> np.ndarray:
        """Each row's place among the levels; or the numbers, as a matrix."""
        text = self.expression.text
        if self.expression.reads != "row" and text not in frame.computed:
            raise depends_on_other_rows(text)
        values = self.expression.values(frame)
        if self.levels is None:
            if values.is_categorical:
                raise TypeError(f"`{text}` was fitted as numbers, but holds {values.data[0]!r}.")
            return values.data.reshape(len(frame), -1)
        labels = values.data if values.is_categorical else pd.Categorical(values.data)
        places = {level: place for place, level in enumerate(self.levels)}
        known = [places.get(label, -1) for label in levels_of(labels.categories)]
        codes = np.array([*known, -1], np.intp)[labels.codes]
        for row in np.flatnonzero(codes < 0)[:1]:
            raise ValueError(
                f"`{text}` is {as_level(labels[row])!r} in row {frame.label(row)!r}, a level that "
                f"the fit has not seen. Its levels are {listing(self.levels)}. Recode those rows, "
                "or leave them out."
            )
        return codes

    def reader(self, frame: Frame) -> Callable[[slice | np.ndarray], np.ndarray]:
        """`encode` for some of the rows."""
        if self.levels or not self.expression.is_plain_in(frame):
            return self.encode(frame).__getitem__
        values = frame.columns[self.expression.text].to_numpy()[:, None]
        return lambda rows: values[frame.places(rows)]


@dataclass(frozen=True, eq=False)
class Coding:
    """A factor's columns in a design: `matrix` has a row for each level or field."""

    factor: str
    labels: tuple[str, ...]
    matrix: scipy.sparse.csr_array
    base: str | None = None  # the label of a base level that was named, but has a column


@dataclass(eq=False)
class FactorSummary:
    """Gathers, batch by batch, what makes an expression a `Factor`."""

    expression: Expression
    first: Values = field(init=False)  # of one row
    seen: dict[Level, PyTree] = field(default_factory=dict)  # with the value that each sorts by
    uncounted: set[Level] = field(default_factory=set)  # levels of the rows that count for nothing
    order: list[Level] | None = None  # the user's, if every batch has the same
    varies: bool = False

    def add(self, frame: Frame, counted: np.ndarray | slice) -> None:
        text, whole = self.expression.text, self.expression.values(frame)
        values = whole.take(counted)
        levels = levels_of(values.data.categories) if values.is_categorical else []
        if not hasattr(self, "first"):
            self.first = values._replace(data=values.data[:1].copy(), undefined=None)
            self.order = levels if values.ordered else None
        if values.is_categorical != self.first.is_categorical:
            raise TypeError(f"`{text}` holds text in some batches, and numbers in others.")
        if values.is_categorical:
            used, labels = np.flatnonzero(np.bincount(values.data.codes)), [*values.data.categories]
            self.seen |= {levels[place]: labels[place] for place in used}
            self.uncounted |= {levels[i] for i in np.flatnonzero(np.bincount(whole.data.codes))}
            self.order = self.order if self.order == levels else None
            self.varies = len(self.seen) > 1
        else:
            frame.refuse_infinite(text, whole.data)
            self.varies = self.varies or bool(np.any(values.data != self.first.data))

    @functools.cached_property
    def factor(self) -> Factor:
        if not self.seen:
            return Factor(self.expression, None)
        check_one_spelling(np.array(list(self.seen), object), f"`{self.expression.text}`")
        order = self.order or sorted(
            self.seen, key=lambda level: (isinstance(self.seen[level], str), self.seen[level])
        )
        return Factor(self.expression, tuple(level for level in order if level in self.seen))

    @property
    def contrasts(self) -> Contrasts:
        given = self.first.contrasts
        given = given() if isinstance(given, type) else given
        if isinstance(given, TreatmentContrasts) and given.base is not UNSET:
            is_text, base = isinstance(given.base, str), as_level(given.base)
            # A date may be named by its text, in any form.
            dates = {x: k for k, x in self.seen.items() if isinstance(x, pd.Timestamp)}
            if dates and not (is_text and base in self.seen):
                base = dates.get(pd.Timestamp(base, tz=next(iter(dates)).tz), base)
            if base not in self.seen:
                raise ValueError(f"The base level {given.base!r} is not among them.")
            return replace(given, base=base)
        if given is None:
            return TreatmentContrasts()
        return given if isinstance(given, Contrasts) else CustomContrasts(given)

    def coding(self, reduced: bool) -> Coding:
        """With one column fewer if `reduced`, since other terms span its sum."""
        text, levels = self.expression.text, self.factor.levels
        if levels is None:
            fields = self.first.fields
            labels = tuple(f"{text}[{name}]" for name in fields) if fields else (text,)
            matrix = scipy.sparse.eye_array(len(labels), format="csr")
            return Coding(text, labels[reduced:], matrix[:, 1:] if reduced else matrix)
        try:
            contrasts, given = self.contrasts, list(levels)
            matrix = contrasts.get_coding_matrix(given, reduced, sparse=True)
            fields = contrasts.get_coding_column_names(given, reduced)
        except (ValueError, TypeError) as error:
            raise ValueError(f"`{text}` has the levels {listing(levels)}. {error}") from error
        name = contrasts.get_factor_format(given, reduced).format
        labels = tuple(name(name=text, field=one) for one in fields)
        named = UNSET if reduced else getattr(contrasts, "base", UNSET)
        base = dict(zip(fields, labels, strict=True)).get(named)
        return Coding(text, labels, scipy.sparse.csr_array(matrix, dtype=float), base)


@dataclass(frozen=True)
class TermBlock:
    """The products of one column from each coding, with the first varying fastest."""

    term: Term
    codings: tuple[Coding, ...]

    @property
    def names(self) -> list[str]:
        return [":".join(some) or "Intercept" for some in self.crossed(lambda x: x.labels)]

    def crossed(self, each: Callable[[Coding], Sequence[PyTree]]) -> list[tuple[PyTree, ...]]:
        """For every column, its entries of the lists that `each` gives for the codings."""
        return [some[::-1] for some in itertools.product(*map(each, reversed(self.codings)))]


@dataclass(frozen=True)
class Design:
    blocks: tuple[TermBlock, ...]
    omitted: tuple[str, ...] = ()  # the blocks' columns that are left out, as collinear

    @classmethod
    def of(
        cls, terms: Sequence[Term], summaries: Mapping[str, FactorSummary], spanned: Sequence[Term]
    ) -> Self:
        """`spanned` are terms that need no columns, since the model or the effects have them."""
        spans = {text for text, summary in summaries.items() if summary.first.spans_intercept}
        terms = [term for term in terms if term not in spanned]
        # Terms can overlap only if they share their numbers, and one has levels too.
        shared = {frozenset(term) - spans for term in (*spanned, *terms) if spans & set(term)}
        asked = [term for term in (*spanned, *terms) if frozenset(term) - spans in shared]
        parts, blocks = _full_rank(asked, spans), []
        for term in terms:
            if not (own := parts.get(term, [dict.fromkeys(term, False)])):
                raise ValueError(f"The effects absorb `{':'.join(term)}`. Leave it out.")
            for part in own:
                codings = (summaries[text].coding(reduced) for text, reduced in part.items())
                blocks.append(TermBlock(term, tuple(codings)))
        return cls(tuple(blocks))

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        omitted = set(self.omitted)
        return tuple(name for block in self.blocks for name in block.names if name not in omitted)

    @functools.cached_property
    def whole(self) -> "Design":
        return Design(self.blocks)

    @property
    def bases(self) -> list[str]:
        """The columns of any base level that the formula names."""

        def are_base(coding: Coding) -> list[bool]:
            return [label == coding.base for label in coding.labels]

        flags = (some for block in self.blocks for some in block.crossed(are_base))
        return list(itertools.compress(self.whole.names, map(any, flags)))

    @functools.cached_property
    def _is_kept(self) -> list[bool]:
        omitted = set(self.omitted)
        return [name not in omitted for name in self.whole.names]

    @property
    def factors(self) -> list[str]:
        return list(dict.fromkeys(text for block in self.blocks for text in block.term))

    def matrix(self, factors: Mapping[str, Factor], frame: Frame, dtype: DType) -> Array:
        if not self.is_sparse(factors):
            return self.row_maker(factors, frame, dtype)(slice(None))
        blocks = [_sparse(block, factors, frame) for block in self.blocks]
        matrix = scipy.sparse.hstack(blocks, format="csr", dtype=dtype)
        return matrix[:, self._is_kept] if self.omitted else matrix

    def row_maker(
        self, factors: Mapping[str, Factor], frame: Frame, dtype: DType
    ) -> Callable[[slice | np.ndarray], np.ndarray]:
        """A function for any of the dense design's rows, in which pandas has no part."""
        readers = {text: factors[text].reader(frame) for text in self.factors}
        codings = {coding for block in self.blocks for coding in block.codings}
        weights = {coding: coding.matrix.T.toarray() for coding in codings}

        def make(rows: slice | np.ndarray) -> np.ndarray:
            def columns(coding: Coding) -> Iterator[np.ndarray]:
                values = readers[coding.factor](rows)
                for one in weights[coding]:
                    yield one.take(values) if values.ndim == 1 else values[:, one.argmax()]

            count = len(range(len(frame))[rows] if isinstance(rows, slice) else rows)
            matrix = np.empty((count, len(self.names)), dtype, order="F")
            products = (x for block in self.blocks for x in _products(block.codings, columns))
            for place, column in enumerate(itertools.compress(products, self._is_kept)):
                matrix[:, place] = column
            return matrix

        return make

    def is_sparse(self, factors: Mapping[str, Factor]) -> bool:
        def entries(coding: Coding) -> float:
            return coding.matrix.nnz / len(factors[coding.factor].levels or [None])

        in_row = sum(math.prod(map(entries, block.codings)) for block in self.blocks)
        return len(self.names) >= max(_SPARSE_WIDTH, in_row / _SPARSE_SHARE)


def _full_rank(terms: Sequence[Term], spans: Container[str]) -> dict[Term, list[dict[str, bool]]]:
    """Each term's blocks, and which of their factors lose a column. formulaic sees stand-ins."""
    aliases = {text: f"v{i}" for i, text in enumerate(dict.fromkeys(itertools.chain(*terms)))}
    texts = {alias: text for text, alias in aliases.items()}
    table = {k: pd.Categorical([0, 1]) if x in spans else [0.0, 1.0] for k, x in texts.items()}
    products = (":".join(map(aliases.__getitem__, term)) or "1" for term in terms)
    formula = formulaic.Formula(" + ".join(["0", *products]), _ordering="none")
    structure = formula.get_model_matrix(pd.DataFrame(table)).model_spec.structure
    return {
        term: [{texts[f.factor.expr]: f.reduced for f in one.factors} for one in found.scoped_terms]
        for term, found in zip(terms, structure, strict=True)
    }


def _products(
    codings: Sequence[Coding], columns: Callable[[Coding], Iterator[np.ndarray]]
) -> Iterator[Scalar]:
    if len(codings) < 2:
        return columns(codings[0]) if codings else iter([1.0])
    pairs = ((a, b) for b in columns(codings[-1]) for a in _products(codings[:-1], columns))
    return (np.multiply(a, b, dtype=float) for a, b in pairs)


def _sparse(block: TermBlock, factors: Mapping[str, Factor], frame: Frame) -> CSR:
    def columns(coding: Coding) -> CSR:
        values = factors[coding.factor].encode(frame)
        if factors[coding.factor].levels is None:
            return scipy.sparse.csr_array(values, dtype=float) @ coding.matrix
        return coding.matrix[values]

    ones = scipy.sparse.csr_array(np.ones((len(frame), 1)))
    return functools.reduce(_row_products, map(columns, block.codings), ones)


def _row_products(fast: CSR, slow: CSR) -> CSR:
    """Each row's Kronecker product, in time that grows only with the entries."""
    slow = slow.tocoo()
    paired = fast[slow.row].tocoo()  # a row of `fast` for each entry of `slow`
    rows, columns = slow.row[paired.row], slow.col[paired.row] * fast.shape[1] + paired.col
    shape = fast.shape[0], fast.shape[1] * slow.shape[1]
    return scipy.sparse.csr_array((paired.data * slow.data[paired.row], (rows, columns)), shape)
