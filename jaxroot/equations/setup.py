"""From the arguments of a public call to a checked `Problem`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, DType, PyTree, Scalar
from jaxroot.core.checks import WIDE
from jaxroot.core.control import Driver, as_numbers, known
from jaxroot.core.pytrees import Layout, theta_of
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.core.tracing.programs import callers_precision, first_process
from jaxroot.data.groups import is_grouped, read_groups
from jaxroot.data.memory import in_one_piece
from jaxroot.data.opening import Opened, open_data
from jaxroot.data.slab import Batch
from jaxroot.data.source import Source
from jaxroot.data.tables.table import Schema, is_typed_out
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Model, RowFunction
from jaxroot.equations.equation import Equation
from jaxroot.equations.keyed import for_sample, is_keyed
from jaxroot.equations.model import anchored, arranged, as_model
from jaxroot.equations.names import name_by_columns, names_of
from jaxroot.equations.nuisance import Nuisance, Reducible
from jaxroot.equations.problem import Matrices, Problem
from jaxroot.equations.uneven import OnlyRanks, Uneven

# Groups are all padded to one length if that makes at most so many times the rows, or so many.
_PADDING, _FEW_ROWS = 4, 2**15


@dataclass(frozen=True)
class Setup:
    """A problem, and what is needed to speak of it in the user's terms."""

    problem: Problem
    theta: Array  # flat
    layout: Layout
    model: Model
    data: Opened
    nuisance: Nuisance = Nuisance()
    # The problem for other frequencies, if the rows were transformed in a way that depends on them.
    resampled: Callable[[Array], Problem] | None = None
    penalty_scale: Scalar = 1.0  # all the rows' weight, over that of those that are kept

    def given(self, *settings: PyTree) -> "Setup":
        """For a call that has these arguments too: if one is traced, so is the driver."""
        if self.problem.driver is Driver.TRACED or Driver.for_inputs(settings) is Driver.HOST:
            return self
        source = self.data.place(self.layout.dtype, Driver.TRACED)
        return replace(self, problem=replace(self.problem, source=source))

    def at_root(self) -> Problem:
        """The problem as a covariance takes it: with any working weights held at θ."""
        problem, model = self.problem, anchored(self.model, self.layout.unflatten(self.theta))
        if model is self.model:
            return problem
        return problem.with_function(_trace_equation(model, self.data.schema, self.layout))

    def reweighted(self, counts: Array) -> Problem:
        """The problem on the same rows in memory, with these frequencies."""
        if self.resampled:
            return self.resampled(counts)
        source = self.problem.source.map(lambda table: replace(table, count=counts))
        return replace(self.problem, source=source)

    @property
    def names(self) -> Sequence[str]:
        """The parameters' names in flat order. Hashable, so a result can keep them through jit."""
        schema = self.data.schema
        columns = schema.columns[: schema.tree.num_leaves]
        if (names := self.model.names(schema.row, columns)) is not None:
            return names
        names = names_of(self.layout)
        if self.layout.size <= WIDE and any(schema.columns):
            names = name_by_columns(self.problem.equation.function.graph, names, schema.columns)
        return self.model.relabel(names, self.layout, schema.row, columns)


@jax.tree_util.register_dataclass
@dataclass
class Reused(Reducible):
    """Data for several calls with one H, which check it, place it and trace H only once."""

    data: PyTree

    def set_up(self, model: Model, theta: PyTree, mesh: Mesh | None) -> Setup:
        if not (first := vars(self).get("first")):
            return vars(self).setdefault("first", set_up(model, self.data, theta, mesh))
        flat = first.layout.flatten(theta_of(theta))
        return replace(first, theta=flat).given(flat)


def set_up(
    H: object, data: PyTree, theta: PyTree, mesh: Mesh | None = None, trains: bool = False
) -> Setup:
    """Check the arguments, trace H, and choose the driver.

    For a method that `trains`, θ keeps its types and H its caller's matmul precision.
    """
    model = as_model(H)
    if isinstance(data, Reducible):
        return data.set_up(model, theta, mesh)
    if is_grouped(data):
        return _set_up_groups(model, data, theta, mesh, trains)
    return set_up_opened(
        model, open_data(data, model.prepare, mesh, is_keyed(model)), theta, trains
    )


def _set_up_groups(
    model: Model, data: PyTree, theta: PyTree, mesh: Mesh | None, trains: bool
) -> Setup:
    """Each group becomes one row."""
    if mesh is not None and jax.process_count() > 1:
        raise ValueError("`Grouped` takes no `mesh` over several processes: a group may span them.")
    table, groups, weights = read_groups(data)
    tree, columns = table.schema.tree, (*table.schema.columns, None)
    model = arranged(model, tree.unflatten(table.leaves), groups)

    def open_units(units: PyTree) -> Opened:
        units = Weighted(units, **weights) if weights else units
        return open_data(units, lambda x, _: x, mesh, is_keyed(model))

    if len(groups.labels) * groups.sizes.max() > max(_PADDING * len(groups.members), _FEW_ROWS):
        model, ranks = Uneven.of(model, tree.unflatten(table.leaves), groups, columns)
        return replace(set_up_opened(model, open_units(ranks), theta, trains), nuisance=OnlyRanks())
    leaves, mask = groups.padded(table.leaves)
    opened = open_units((tree.unflatten(leaves), mask))
    columns += opened.schema.columns[len(columns) :]
    opened = replace(opened, schema=replace(opened.schema, columns=columns))
    return set_up_opened(model, opened, theta, trains)


def set_up_opened(model: Model, opened: Opened, theta: PyTree, trains: bool = False) -> Setup:
    schema = opened.schema
    theta = theta_of(theta)
    given = jax.tree.leaves(theta)
    theta = model.complete(schema.row, theta)
    dtype = widest_float([*given, *schema.shapes])
    layout = layout_of(theta, dtype, trains)
    place = functools.cache(functools.partial(opened.place, dtype))

    def source_for(*functions: PyTree) -> Source:
        return place(Driver.for_inputs(opened.inputs, theta, functions))

    model = model.calibrated(functools.partial(cross_moments, source_for, schema))
    function = None
    if is_typed_out(theta):
        # [0.0, 0.0] is usually meant as an array, but is also a pytree of two numbers.
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            as_array = Layout(jax.tree.structure(0), (as_numbers(theta).shape,), dtype)
            function, layout = _trace_equation(model, schema, as_array), as_array
    function = function or _trace_equation(model, schema, layout)
    on_rows = functools.partial(trace_on_rows, schema=schema, layout=layout)
    structure = model.structure(layout).map(
        on_rows, functools.partial(on_rows, unblock_gradients=True)
    )
    equation, matrices = Equation(function, schema.sparse), Matrices.for_size(layout.size)
    source = in_one_piece(source_for(function)) if function.graph.holds else source_for(function)
    problem = Problem(equation, source, replace(structure, keyed=schema.is_numbered), matrices)
    first_process()  # placing the data has started XLA, even for a fit that compiles nothing
    nuisance = next((hold.nuisance for hold in problem.holds), Nuisance())
    return Setup(problem, layout.flatten(theta), layout, model, opened, nuisance)


def trace_on_rows(
    function: RowFunction,
    schema: Schema,
    layout: Layout,
    call: Callable[..., PyTree] | None = None,
    unblock_gradients: bool = False,
) -> Traced:
    """`function(row, θ)` as a function of a row's leaves and a flat θ."""

    # Short floats are seen as they came, and other parameters at the precision of the sums.
    short = tuple(dtype for dtype in layout.types or () if np.dtype(dtype).itemsize < 4)
    types = short and [x if x in short else layout.dtype for x in layout.types or ()]

    def flat(as_stored: PyTree, function: RowFunction, leaves: list[Array], theta: Array) -> PyTree:
        function = for_sample(function, leaves[-1]) if schema.is_numbered else function
        row = [schema.unflatten(leaves, as_stored)] if schema.tree.num_leaves else []
        args = (*row, layout.unflatten(theta, types))
        return call(function, *args) if call else function(*args)

    def traced(*as_stored: DType) -> Traced:
        return trace(
            jax.tree_util.Partial(functools.partial(flat, as_stored), function),
            list(schema.shapes),
            jax.ShapeDtypeStruct((layout.size,), layout.dtype),
            unblock_gradients=unblock_gradients,
            precision=_matmul_precision(layout),
        )

    try:
        return traced(*short)
    except TypeError as error:
        # Unsigned integers are widened, unless H turns out to take them for raw random keys.
        if "uint32" not in str(error) or np.dtype(np.uint32) not in schema.stored:
            raise
        return traced(*short, np.dtype(np.uint32))


def _trace_equation(model: Model, schema: Schema, layout: Layout) -> Traced:
    def call(model: Model, *args: PyTree) -> tuple[Array, ...]:
        value, loss = model.with_loss(*args)
        value = layout.flatten_equations(value)
        return (value,) if loss is None else (value, jnp.asarray(loss, layout.dtype))

    try:
        return trace_on_rows(model, schema, layout, call, unblock_gradients=True)
    except TypeError as error:
        if "positional argument" in str(error) and schema.is_numbered:
            wanted = "(row, theta, key)" if schema.tree.num_leaves else "(theta, key), with no data"
            raise TypeError(f"{error}. A keyed function is called with {wanted}.") from error
        if "missing 1 required positional argument" in str(error):
            wanted = "(row, theta)" if schema.shapes else "(theta) alone, since there is no data"
            raise TypeError(
                f"{error}. H is called with {wanted}. If it also takes a random key, wrap it in "
                "jaxroot.keyed, as in keyed(H) or from_loss(keyed(loss))."
            ) from error
        if "string indexing" not in str(error) or not any(schema.columns):
            raise
        raise TypeError(
            "H reads a column by name, but a row of a frame is an array in the order of its "
            "columns. Pass a dict of the columns instead, such as dict(frame) in pandas."
        ) from error


def cross_moments(
    source_for: Callable[..., Source], schema: Schema, function: Callable[[PyTree], PyTree]
) -> Array:
    """The weighted mean of u·vᵀ, where `function(row)` gives the vectors (u, v)."""
    traced = trace(lambda leaves: function(schema.unflatten(leaves)), list(schema.shapes))
    width = max(node.size for node in traced.graph.inputs + traced.graph.outputs)
    total, mass = source_for(traced).total(_cross_sums, traced, width=width)
    return total / mass


def _cross_sums(batch: Batch, function: Traced) -> tuple[Array, Array]:
    u, v = jax.vmap(function)(batch.dense)
    return (u.T * batch.weight) @ v, jnp.sum(batch.weight)


def layout_of(theta: PyTree, dtype: DType, trains: bool) -> Layout:
    """Of a θ that has been checked to hold finite numbers."""
    for leaf in jax.tree.leaves(theta):
        values = np.zeros((), leaf.dtype) if known(leaf) is None else np.asarray(leaf)
        if not np.can_cast(values.dtype, np.longdouble):
            raise TypeError(f"θ must hold real numbers, not {leaf!r}.")
        if not np.all(np.isfinite(values)):
            raise ValueError("θ holds NaN or infinity.")
    if not (layout := Layout.of(theta, dtype)).size:
        raise ValueError("θ holds no parameters.")
    types = tuple(_own_type(leaf, dtype) for leaf in jax.tree.leaves(theta)) if trains else None
    return replace(layout, types=types)


def _own_type(leaf: Array, otherwise: DType) -> DType:
    is_own = hasattr(leaf, "dtype") and not getattr(leaf, "weak_type", False)
    is_float = is_own and jnp.issubdtype(leaf.dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(leaf.dtype) if is_float else otherwise


def _matmul_precision(layout: Layout) -> str | None:
    """A network, which is several arrays with a matrix among them, trains at the device's own."""
    if not layout.types:
        return "highest"
    is_network = len(layout.shapes) > 1 and max(map(len, layout.shapes)) > 1
    return callers_precision() or (None if is_network else "highest")


def widest_float(leaves: Sequence[object]) -> DType:
    """The widest float among the data and θ; JAX's default if neither has one."""
    dtypes = [getattr(leaf, "dtype", None) for leaf in leaves if not getattr(leaf, "weak_type", 0)]
    floats = [x for x in dtypes if isinstance(x, np.dtype) and jnp.issubdtype(x, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *floats) if floats else float)
