"""Equations that need something of all the rows, such as a risk set or a group's effect.

That is computed at θ and held fixed, which leaves an ordinary equation of one row. If it has no
first-order effect on G, the ordinary equation has the true G, A and influences at θ.

A `Hold` is a step of H's graph, so it survives whatever wraps H: a stack, a weight, a change of
basis, or a user's own function. Code that evaluates that step row by row gets an error.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxroot.core.arrays import Array, PyTree, irregular, is_numpy, xp
from jaxroot.core.control import frozen, insist
from jaxroot.core.tracing.graph import HOLD, Graph, Step, Traced, trace
from jaxroot.core.tracing.interpreter import interpreted
from jaxroot.core.tracing.programs import KEPT, compiled
from jaxroot.data.memory import Resident
from jaxroot.data.source import Source
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.equations.equation import Equation
from jaxroot.equations.nuisance import Nuisance


class Part(NamedTuple):
    """What a hold is given by some rows that are in memory together."""

    rows: Any  # its inputs, with a leading axis
    weight: Array  # all that multiplies a row's equation
    count: Array | None  # type: ignore[assignment]  # the copies that each row stands for


class Site(NamedTuple):
    """One use of a hold, at one θ."""

    parts: Callable[[], Iterable[Part]]  # a pass over the data
    shared: Any  # the inputs that are the same in every row
    moves: Any  # for each input of a row, whether it depends on θ
    memory: dict[Hashable, Any]  # lasts as long as the rows do, for warm starts and sorted orders
    own_memory: dict[Hashable, Any]  # the same, for this use alone
    is_streamed: bool


class Hold:
    """A subclass is a hashable value with no arrays, and gives `gather` and `row`."""

    refusal: ClassVar[str]  # why it cannot be worked out from one row
    failure: ClassVar[str] = ""  # what to try if it comes out as NaN
    nuisance: ClassVar[Nuisance] = Nuisance()
    # Whether a subsample's root is near that of all the rows.
    allows_subsample: ClassVar[bool] = True
    # Whether rows of no weight may be added, which needs it to know rows only by their values.
    allows_padding: ClassVar[bool] = False
    # Whether a factor by which H multiplies its first output counts as the row's weight.
    takes_weight_from_H: ClassVar[bool] = False

    def __call__(self, inputs: PyTree, shared: PyTree, *like: jax.ShapeDtypeStruct) -> list[Array]:
        """Its outputs for one row, which have the shapes `like`."""
        leaves, tree = jax.tree.flatten((inputs, shared))
        return _hold.bind(*map(jnp.asarray, leaves), hold=self, tree=tree, like=like)

    def gather(self, site: Site, for_matrices: bool) -> Callable[[Part], PyTree]:
        """Read all the rows, and return a function that gives what each row of a part holds.

        Unless it is `for_matrices`, only the sums of H and of the loss at θ have to be right.
        """
        raise NotImplementedError

    def row(self, inputs: PyTree, shared: PyTree, held: PyTree, held_at: PyTree) -> PyTree:
        """The outputs at any θ, where `held_at` is what `shared` was for `gather`."""
        raise NotImplementedError


def _refuse(*_: object, hold: Hold, **__: object) -> NoReturn:
    raise TypeError(hold.refusal)


_hold = Primitive(HOLD)
_hold.multiple_results = True
_hold.def_abstract_eval(
    lambda *_, like, **__: [jax.core.ShapedArray(x.shape, x.dtype) for x in like]
)
_hold.def_impl(_refuse)
batching.primitive_batchers[_hold] = ad.primitive_jvps[_hold] = _refuse
mlir.register_lowering(_hold, _refuse)


def held(
    equation: Equation, source: Source, theta: Array, for_matrices: bool
) -> tuple[Equation, Source]:
    """An ordinary equation and its rows. On a device, one program makes them."""
    make = _held if source.is_numpy else compiled(_held)
    theta, holds = xp.asarray(theta, equation.dtype), equation.function.graph.holds
    can_pad = all(step.eqn.params["hold"].allows_padding for step in holds)
    if not (can_pad and isinstance(source, Resident) and (padded := source.padded)):
        return make(equation, source, theta, for_matrices=for_matrices)
    equation, found = make(equation, padded, theta, for_matrices=for_matrices)
    return equation, source.with_first(next(found.parts()).table.leaves)


def _held(
    equation: Equation, source: Source, theta: Array, *, for_matrices: bool
) -> tuple[Equation, Source]:
    function, dtype = equation.function, equation.dtype
    graph, steps = function.graph, function.graph.holds
    moving = graph.reached_from(graph.inputs[-1:])

    def read(table: Table) -> tuple[list[Part], list[PyTree]]:
        return _read(function, _dense(table), theta)

    # The constants are kept too, so that no others can take their ids.
    name = graph, *map(id, function.constants)
    memory = source.memory.setdefault(name, {"constants": function.constants})
    is_streamed, table = source.rows is None, next(source.parts()).table
    if "parts" in memory:
        first = memory["parts"], read(table[:1])[1]
    else:
        first = read(table)
        if source.is_numpy and not is_streamed and _are_rows_fixed(function, table, theta):
            memory["parts"] = first[0]

    def parts(number: int) -> Iterable[Part]:
        found = (read(part.table) for part in source.parts()) if is_streamed else [first]
        return (own[number] for own, _ in found)

    gathered = []
    for number, (step, shared) in enumerate(zip(steps, first[1], strict=True)):
        moves = jax.tree.map(moving.__contains__, _inputs(step)[0])
        own, own_memory = functools.partial(parts, number), memory.setdefault(number, {})
        site = Site(own, shared, moves, source.memory, own_memory, is_streamed)
        gathered.append(step.eqn.params["hold"].gather(site, for_matrices))

    def columns(own: list[Part]) -> PyTree:
        found = [gather(part) for gather, part in zip(gathered, own, strict=True)]
        return jax.tree.map(lambda column: xp.asarray(column, dtype), found)

    more, tree = jax.tree.flatten(columns(first[0]))
    held_at = jax.tree.leaves(first[1])
    filled, used = _filled(graph, len(equation.sparse), tree, tuple(x.shape[1:] for x in more))

    def with_columns(table: Table) -> Table:
        own = jax.tree.leaves(columns(read(table)[0])) if is_streamed else more
        kept = _dense(replace(table, leaves=[table.leaves[place] for place in used]))
        return Table([*kept.leaves, *own], table.count, table.sampling)

    filled = replace(filled, constants=[*filled.constants, *function.constants, *held_at])
    return Equation(filled, (False,) * (len(used) + len(more))), source.map(with_columns)


def _dense(table: Table) -> Table:
    return replace(table, leaves=[xp.asarray(dense(leaf)[:]) for leaf in table.leaves])


def _inputs(step: Step) -> tuple[PyTree, PyTree]:
    """The nodes of a row's inputs, and of the shared ones."""
    return step.eqn.params["tree"].unflatten(step.inputs)


def _read(function: Traced, table: Table, theta: Array) -> tuple[list[Part], list[PyTree]]:
    """For each hold, what the rows give it; and its shared inputs."""
    run = interpreted if is_numpy(table.leaves) else compiled
    weight = xp.ones_like(table.leaves[0], theta.dtype, shape=len(table))
    weight = weight if (given := table.weight) is None else weight * given

    parts, shared = [], []
    count = None if table.count is None else xp.asarray(table.count, theta.dtype)
    for rows, own, slopes in run(_evaluate_inputs)(function, table.leaves, theta):
        parts.append(Part(rows, weight if slopes is None else weight * _factor(*slopes), count))
        shared.append(own)
    return parts, shared


def _are_rows_fixed(function: Traced, table: Table, theta: Array) -> bool:
    """Whether what the rows give each hold is the same at every θ, so need be read only once."""

    def of_rows(function: Traced, leaves: list[Array], theta: Array) -> PyTree:
        return [(rows, slopes) for rows, _, slopes in _evaluate_inputs(function, leaves, theta)]

    graph = trace(jax.tree_util.Partial(of_rows, function), _dense(table[:1]).leaves, theta).graph
    return graph.reached_from(graph.inputs[-1:]).isdisjoint(graph.outputs)


def _evaluate_inputs(function: Traced, leaves: list[Array], theta: Array) -> PyTree:
    graph, steps = function.graph, function.graph.holds
    blank = {node: jnp.zeros(node.shape, node.aval.dtype) for s in steps for node in s.outputs}

    def of_row(step: Step, row: list[Array]) -> PyTree:
        stored = dict(zip(graph.inputs, [*function.constants, *row, theta], strict=True))
        given = stored | {
            node: leaf.astype(row_dtype(leaf.dtype))
            for node, leaf in zip(graph.inputs[-1 - len(row) : -1], row, strict=True)
        }
        found = zip(step.inputs, graph.evaluate(step.inputs, given), strict=True)
        # A leaf that is handed straight on is not widened, which would copy it.
        inputs, shared = step.eqn.params["tree"].unflatten(stored.get(*pair) for pair in found)
        if not step.eqn.params["hold"].takes_weight_from_H:
            return inputs, shared, None

        def mean_of_H(output: Array) -> Array:
            value = graph.evaluate(graph.outputs[:1], given | blank | {step.outputs[0]: output})[0]
            return value.sum() / output.size

        ones = np.ones(step.outputs[0].shape, theta.dtype)
        ways = ones, np.abs(irregular(ones))
        return inputs, shared, [jax.jvp(mean_of_H, (way - 1,), (way,))[1] for way in ways]

    return [jax.vmap(functools.partial(of_row, s), out_axes=(0, None, 0))(leaves) for s in steps]


def _factor(slope: Array, other: Array) -> Array:
    """A row's weight, from two of H's slopes in the hold's output. Both must be multiples of it."""
    first, second = frozen((slope * xp.mean(other), other * xp.mean(slope)))
    is_weight = ~xp.any(
        (xp.abs(first - second) > 1e-2 * xp.abs(second)) | (slope * slope.sum() < 0)
    )
    message = "H may multiply this model by one weight a row, which is not negative, and no more."
    return xp.where(insist(is_weight, lambda: ValueError(message)), xp.abs(slope), np.nan)


@functools.lru_cache(maxsize=KEPT)
def _filled(
    graph: Graph, row_leaves: int, tree: Any, shapes: tuple[tuple[int, ...], ...]
) -> tuple[Traced, list[int]]:
    """H with each hold replaced by its `row`; and which leaves of the data that still reads.

    Its arguments are H's constants, the holds' shared inputs, those leaves, what is held, and θ.
    """
    steps, (*constants, theta) = graph.holds, graph.inputs
    constants, row = constants[:-row_leaves], constants[-row_leaves:]

    def traced(used: list[int]) -> Traced:
        def H(given: PyTree, held_at: PyTree, leaves: PyTree, held: PyTree, at: Array) -> PyTree:
            values = {node: jnp.zeros(node.shape, node.aval.dtype) for node in row}
            values |= zip(
                [*constants, *(row[i] for i in used), theta], [*given, *leaves, at], strict=True
            )
            for step, *own in zip(steps, held, held_at, strict=True):
                inputs = step.eqn.params["tree"].unflatten(graph.evaluate(step.inputs, values))
                outputs = step.eqn.params["hold"].row(*inputs, *own)
                values |= zip(step.outputs, outputs, strict=True)
            return tuple(graph.evaluate(graph.outputs, values))

        nodes = constants, [_inputs(step)[1] for step in steps], [row[i] for i in used]
        columns = tree.unflatten(jax.ShapeDtypeStruct(shape, theta.aval.dtype) for shape in shapes)
        return trace(H, *jax.tree.map(lambda node: node.example, nodes), columns, theta.example)

    whole = traced(list(range(row_leaves))).graph
    needed, leaves = whole.needs(whole.outputs), whole.inputs[-1 - len(shapes) - row_leaves :]
    used = [place for place in range(row_leaves) if leaves[place] in needed]
    return traced(used), used
