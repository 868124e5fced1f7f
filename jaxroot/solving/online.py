"""Learning from batches as they arrive, by the updates that `solve` and `iterate` make."""

import functools
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, all_finite, xp
from jaxroot.core.checks import RowError
from jaxroot.core.control import as_numbers, choose, known, on_host
from jaxroot.core.counter import Counter
from jaxroot.core.pytrees import Layout, theta_of
from jaxroot.core.shuffle import LONGEST_EPOCH, Cursor
from jaxroot.core.status import Status
from jaxroot.core.tracing.programs import compiled, precisely
from jaxroot.data.groups import is_grouped
from jaxroot.data.memory import Whole
from jaxroot.data.numbering import numbers
from jaxroot.data.opening import NoRows, Opened, open_data
from jaxroot.data.sampler import Draws, Sampler
from jaxroot.data.slab import Slab
from jaxroot.data.sparse import SparseRows, is_sparse
from jaxroot.data.stream import Stream
from jaxroot.data.tables.table import Schema, Table, is_typed_out, read_table
from jaxroot.equations.base import Model
from jaxroot.equations.equation import Equation
from jaxroot.equations.keyed import is_keyed
from jaxroot.equations.model import as_model, keeping_loss
from jaxroot.equations.names import names_of
from jaxroot.equations.nuisance import Reducible
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import layout_of, set_up_opened, widest_float
from jaxroot.methods.base import Method
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.stochastic import State, Stochastic
from jaxroot.solving.checkpoint import functions_within, transformations
from jaxroot.solving.solution import Solution
from jaxroot.solving.solve import check_method, trains
from jaxroot.solving.status import Intervals, Outcome
from jaxroot.solving.stochastic.packing import About, Contents, Form, OnlineState
from jaxroot.solving.stochastic.renewal import Renewal, renewed
from jaxroot.solving.stochastic.updates import Samples, batch_at

_UNDER_WAY = "The run is under way. No row is read twice, so θ is not checked against a root."
_OVERFLOWS = 5  # batches in a row, which no longer suggests odd rows but a θ that has run off
_DIVERGED = "H overflows on every new batch, so θ has run off. Start again with a smaller step."
_OF_ONE_PASS = {
    Status.CONVERGED: "Converged.",
    Status.MAX_STEPS: "The pilot's rows are too unlike the later ones to trust the estimate. Give "
    "the rows in a random order. If some kind of row is rare, raise OnePass's `pilot`.",
}
_NO_ROOT = "The rows so far determine no root. More may."


class Online:
    """A learner for batches that keep arriving, with pure `init`, `update` and `result`.

    The state is a pytree of fixed size, so they work under `jit`, `scan` and `vmap`. A batch with
    NaN or infinity, or on which H² overflows, changes nothing but the count `state.skipped`.

    Args:
        H: One row's equation, or a built-in model.
        method: `SGD` with a step or an optimizer, or `EpochGD`, for one update with each batch.
            Or `OnePass()`, which renews an estimate and its covariance.

    >>> learner = jaxroot.Online(lambda x, theta: x - theta, jaxroot.OnePass())
    >>> state = learner.init(0.0)
    >>> for batch in np.array([1.0, 2.0]), np.array([6.0]):
    ...     state = learner.update(state, batch)
    >>> print(learner.result(state).theta.round(6), state.skipped)
    3.0 0
    """

    def __init__(self, H: Any, method: Method) -> None:
        if not isinstance(method, Stochastic | OnePass):
            raise TypeError(f"Online needs SGD(...), EpochGD(...) or OnePass(), not {method!r}.")
        if getattr(method, "tunes_itself", False):
            raise ValueError(
                "SGD tunes its step on rows that it can read again. Give Online's SGD a `step` or "
                "an `optimizer`, or use OnePass(), which needs neither."
            )
        self._model = as_model(keeping_loss(H) if trains(method) else H)
        self._model.calibrated(_refuse_calibration)
        self._method, self._owner = method, (_fingerprint(self._model), _kind(method))
        self._rows: dict[Layout, Schema] = {}  # as the first batch had them
        self._program = functools.cache(self._compile)
        self._latest: tuple[Any, Any] = None, None  # a state's form, and its program
        # OnePass stays on the host, where its programs serve batches of any size.
        self._is_compiled = isinstance(method, Stochastic)

    @precisely
    def init(self, theta0: PyTree) -> OnlineState:
        """The state before any batch. Built-in models too need a `theta0`."""
        if (theta := theta_of(theta0)) is None:
            raise TypeError("Online needs a theta0, since it has seen no row to size θ by.")
        theta = as_numbers(theta) if is_typed_out(theta) else theta
        layout = layout_of(theta, widest_float(jax.tree.leaves(theta)), trains(self._method))
        method, flat = self._method.bind(layout), layout.flatten(theta)
        if isinstance(method, Stochastic):
            state = method.init(flat)
        else:
            state = State(flat, Renewal.empty(method, flat), Counter(), None, np.True_)  # type: ignore[arg-type]
        state = state._replace(sound=np.ones((), layout.dtype))  # a bool would need its own array
        return OnlineState.of(Contents(state), About(layout, layout.types, *self._owner))

    def update(self, state: OnlineState, batch: PyTree = None) -> OnlineState:
        """The state after a `batch`: any number of rows, or None for an H that takes no data."""
        # A model's first batch is checked on the host, where a fault can be named.
        is_checked = self._rows or not self._model.is_built_in
        if self._is_compiled and is_checked and type(state) is OnlineState:
            form, program = self._latest
            if state._form is not form:  # even hashing it takes long, beside a small update
                self._latest = form, program = state._form, self._program(state._form)
            try:
                return OnlineState(program(state._arrays, batch), form)
            except TypeError:  # `jit` takes no frame or sparse matrix. A real fault comes up again.
                pass
        return self._update(state, batch)

    @precisely
    def result(self, state: OnlineState) -> Solution:
        """The estimate so far, with any intervals that the method brings."""
        self._check(state)
        now, _, skipped, overflows = on_host(state).contents()
        theta = self._method.result(now) if isinstance(self._method, Stochastic) else now.theta
        outcome = Outcome.unmade(theta, Status.INTERRUPTED).after(1, now.count.whole())
        is_lost, is_settled = overflows.whole() >= _OVERFLOWS, np.True_
        status = choose(is_lost, np.int32(Status.DIVERGED), outcome.status)
        outcome = outcome._replace(status=status, residual=outcome.residual + np.nan)
        if isinstance(found := now.memory, Renewal):
            intervals = Intervals(np.True_, found.cov)
            outcome = outcome._replace(
                status=found.status, residual=found.residual, intervals=intervals
            )
        elif (average := now.average) is not None:
            is_settled = average.has_settled & (average.count.whole() > 1)
            scale = xp.where(is_settled & ~is_lost, average.random_scale(), np.nan)
            outcome = outcome._replace(intervals=Intervals(np.True_, None, scale))
        layout = state._about.layout
        solution = Solution._of(layout, names_of(layout), self._method.name, outcome)
        if known(state) is None:
            return solution
        detail = _DIVERGED if is_lost else _UNDER_WAY
        if isinstance(found, Renewal):
            detail = _OF_ONE_PASS.get(solution.status, _NO_ROOT)
        detail += " Intervals need iterates that have settled." * (not (is_settled or is_lost))
        if count := skipped.whole():
            labels = "the model refused their labels, or " * self._model.is_built_in
            detail += f" Batches skipped since {labels}they or H were not finite: {count:,}."
        return replace(solution, _detail=detail)

    def __reduce__(self) -> tuple[PyTree, ...]:
        return Online, (self._model, self._method)

    def _compile(self, form: Form) -> Callable[[list[Array], PyTree], list[Array]]:
        """On bare arrays, since JAX takes longer to open a class than to make a small update."""
        return jax.jit(lambda arrays, batch: self._update(OnlineState(arrays, form), batch)._arrays)

    @precisely
    def _update(self, state: OnlineState, batch: PyTree) -> OnlineState:
        self._check(state)
        try:
            opened, problem = self._set_up(state, batch)
        except NoRows:
            return state
        except RowError:  # a model's check, which NaN fails too
            leaves = (x.data if is_sparse(x) else x for x in read_table(batch).leaves)
            if all(map(all_finite, leaves)):
                raise
            return OnlineState.of(_skipping(on_host(state).contents()), state._about)
        if isinstance(self._method, OnePass):
            return _renewed(self._method, problem, Table(*opened.inputs), on_host(state))
        size, slab = _batch_of(problem.source, self._method, state.contents().samples)
        method: Any = replace(self._method, batch_size=size).bind(state._about.layout)  # type: ignore[type-var]
        kind = {"keyed": problem.structure.keyed, "drawn": isinstance(problem.source, Draws)}
        return _stepped(method, problem.equation, slab, state, **kind)

    def _set_up(self, state: OnlineState, batch: PyTree) -> tuple[Opened, Problem]:
        layout, model = state._about.layout, self._model
        if isinstance(batch, Stream | Sampler | Reducible) or is_grouped(batch):
            raise TypeError(
                f"A batch is arrays, which may be Weighted, not {type(batch).__name__}."
            )
        first = self._rows.get(layout)
        if batch is None and (
            isinstance(self._method, OnePass) or (first and first.tree.num_leaves)
        ):
            raise TypeError("This learner needs a batch of rows: call update(state, batch).")

        def narrowed(leaf: Array) -> Array:
            is_wide = leaf.dtype.kind == "f" and leaf.dtype.itemsize > layout.dtype.itemsize
            return leaf.astype(layout.dtype) if is_wide else leaf

        def prepare(rows: PyTree, _: bool) -> PyTree:
            return jax.tree.map(narrowed, model.prepare(rows, False))

        try:
            opened = open_data(batch, prepare, None, is_keyed(model))
        except TypeError as error:
            error.add_note("A batch of one row needs a first axis too, as in (x[None], y[None]).")
            raise
        schema, first = opened.schema, first or opened.schema
        if not schema.is_like(first):
            raise ValueError(
                f"The rows of this batch have the parts {schema.described()}, but those of earlier "
                f"ones had {first.described()}. For other rows, make another learner."
            )
        try:
            problem = set_up_opened(model, opened, state.theta, trains(self._method)).problem
        except (TypeError, ValueError, IndexError) as error:
            error.add_note(
                f"The first axis of a batch counts its rows, whose parts are {schema.described()}."
            )
            raise
        self._rows[layout] = first
        check_method(self._method, problem)
        return opened, problem

    def _check(self, state: OnlineState) -> None:
        if not isinstance(state, OnlineState):
            raise TypeError(f"`state` must come from `init` or `update`, not be {type(state)}.")
        if state._is_batch:
            raise ValueError("This is a batch of states. Make the call inside jax.vmap too.")
        pairs = zip(("equation", "method"), state._about[2:], self._owner, strict=True)
        for kind, theirs, own in pairs:
            if theirs != own:
                raise ValueError(
                    f"This state is from another {kind}: {theirs}, where this learner has {own}. "
                    "To go on from its θ, pass `state.theta` to `init`."
                )


def _batch_of(source: Any, method: Stochastic, used: Counter) -> tuple[int, Slab]:
    """How many samples the next update takes, and a slab that begins with them."""
    size = method.batch_size
    if isinstance(source, Draws):  # those that `iterate` draws once so many are `used`
        epoch = Counter.of(LONGEST_EPOCH).high
        cursor = Cursor(used.high // epoch, used._replace(high=used.high % epoch).real(np.int32))
        return size, source.first(LONGEST_EPOCH, method.key).take(cursor, size, size)
    if 1 < size < source.rows:
        raise ValueError(
            f"This batch has {source.rows:,} rows, but the method's `batch_size` is {size:,}. Each "
            "call is one update: split the batch, or leave `batch_size` out."
        )
    if isinstance(source, Whole):
        return source.rows, source.slab
    return source.rows, source.slab_of([source.table], source.capacity(source.rows))


@compiled
def _stepped(
    method: Stochastic,
    equation: Equation,
    slab: Slab,
    old: OnlineState,
    *,
    keyed: bool,
    drawn: bool,
) -> OnlineState:
    """Drawn samples are used up even if they are skipped, or they would come up for ever."""
    now, size = old.contents(), method.batch_size
    is_weighted = slab.count is not None or slab.sampling is not None
    mean_weight = np.ones((), slab.dtype) if is_weighted else None
    samples = Samples(mean_weight, now.samples if keyed and not drawn else None)
    value, loss = batch_at(equation, slab, samples, 0, size, None)(now.run.theta)
    # H is judged before it is used, so that XLA fuses the choice with the update. A comparison or
    # a clip in H would hide a NaN in the rows.
    pairs = zip(slab.window(0, size).leaves, equation.used_leaves(), strict=True)
    rows = [x.values if isinstance(x, SparseRows) else x for x, is_used in pairs if is_used]
    is_finite = jnp.isfinite(sum(x.sum() for x in rows if x.dtype.kind == "f"))
    is_sound = is_finite & jnp.isfinite(value @ value)
    now = now._replace(overflows=choose(is_sound, Counter(), now.overflows.plus(is_finite)))

    run = method.update(now.run, lambda _: lambda _: (value, loss), 1, 1)
    taken = now._replace(run=run, samples=now.samples.plus(size))
    return old.then(is_sound, taken, _skipping(now, size * drawn))


def _renewed(method: OnePass, problem: Problem, rows: Table, old: OnlineState) -> OnlineState:
    now = old.contents()
    if problem.structure.keyed:
        rows = replace(rows, leaves=[*rows.leaves[:-1], numbers(now.samples, len(rows))])
    memory, is_sound = renewed(method, problem, rows, now.run.memory)
    run = now.run._replace(theta=memory.state.theta, memory=memory, count=now.run.count.plus(1))
    taken = now._replace(run=run, samples=now.samples.plus(len(rows)))
    return old.then(is_sound, taken, _skipping(now))


def _skipping(now: Contents, samples: int = 0) -> Contents:
    return now._replace(samples=now.samples.plus(samples), skipped=now.skipped.plus(1))


def _refuse_calibration(function: Callable[..., PyTree]) -> Array:
    raise TypeError(
        "This model takes constants from all the rows at once, as a first stage does, so cannot "
        "learn from batches. Write its stages as one H."
    )


def _fingerprint(model: Model) -> str:
    """A name that tells equations apart by their code, and is the same in another process."""
    leaves, tree = jax.tree.flatten(model)
    codes = [f.__code__ for f in functions_within(*leaves) if not _is_jaxs(f)]
    text = repr([tree, *((code.co_code, _constants(code), code.co_names) for code in codes)])
    number = zlib.crc32(re.sub(r" at 0x[^>]*", "", text).encode())
    return f"{codes[0].co_name if codes else type(model).__name__} ({number:08x})"


def _constants(code: CodeType) -> list[object]:
    """A set of strings has another order in each process."""
    return [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in code.co_consts]


def _is_jaxs(function: FunctionType) -> bool:
    """Such as the wrapper that `jax.grad` makes, whose code changes with JAX's version."""
    return function.__globals__.get("__name__", "").startswith("jax.")


def _kind(method: Method) -> str:
    parts = transformations(method)
    if isinstance(method, Stochastic) and method.averages_from is not None:
        parts.append("an average")
    return f"{method.name} with {', '.join(parts)}" if parts else method.name
