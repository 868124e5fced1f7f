"""From the arguments of a public call to a checked `Problem`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.source import Opened, open_data
from jaxroot.data.table import Schema, is_typed_out
from jaxroot.equations.equation import Equation
from jaxroot.equations.graph import Traced, trace
from jaxroot.equations.model import Model, as_model
from jaxroot.equations.moments import cross_moments
from jaxroot.equations.naming import name_by_columns
from jaxroot.equations.parameters import Layout
from jaxroot.equations.problem import WIDE, Problem
from jaxroot.numerics.control import is_traced


class Estimate:
    """A result with a `theta`, which can be passed wherever a θ can."""

    theta: Any


@dataclass(frozen=True)
class Setup:
    """A problem, and what is needed to speak of it in the user's terms."""

    problem: Problem
    theta: Array  # flat
    layout: Layout
    model: Model
    data: Opened

    @property
    def names(self) -> Sequence[str]:
        """The parameters' names in flat order. Hashable, so a result can keep them through jit."""
        schema = self.data.schema
        if (names := self.model.names(schema.row, schema.columns)) is not None:
            return names
        names = self.layout.names()
        if self.layout.size <= WIDE and any(schema.columns):
            names = name_by_columns(self.problem.equation.function.graph, names, schema.columns)
        return self.model.relabel(names, self.layout, schema.row, schema.columns)


def set_up(H: Any, data: Any, theta: Any, mesh: Any = None) -> Setup:
    model = as_model(H)
    opened = open_data(data, model.prepare, mesh)
    schema = opened.schema
    theta = theta.theta if isinstance(theta, Estimate) else theta
    given = jax.tree.leaves(theta)
    theta = model.complete(schema.row, theta)
    dtype = _precision([*given, *schema.shapes])
    layout = _layout(theta, dtype)
    source = opened.place(dtype)
    model = model.calibrated(functools.partial(cross_moments, source, schema))
    function = None
    if is_typed_out(theta):
        # [0.0, 0.0] is usually meant as an array, but is also a pytree of two numbers.
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            as_array = Layout(jax.tree.structure(0), (_typed_shape(theta),), dtype)
            function, layout = _trace_equation(model, schema, as_array), as_array
    function = function or _trace_equation(model, schema, layout)
    companions = {
        name: trace_on_rows(companion, schema, layout, thaw=name.endswith("/"))
        for name, companion in model.companions().items()
    }
    problem = Problem(
        Equation(function, schema.sparse),
        source,
        companions,
        unique=model.has_unique_root(),
        diagonal=layout.size > WIDE,
    )
    return Setup(problem, layout.flatten(theta), layout, model, opened)


def trace_on_rows(
    function: Any,
    schema: Schema,
    layout: Layout,
    call: Callable[..., Any] | None = None,
    thaw: bool = False,
) -> Traced:
    """`function(row, θ)` as a function of a row's leaves and a flat θ."""

    def flat(function: Any, leaves: list[Array], theta: Array) -> Any:
        row = [schema.tree.unflatten(leaves)] if leaves else []
        args = (*row, layout.unflatten(theta))
        return call(function, *args) if call else function(*args)

    theta = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    return trace(jax.tree_util.Partial(flat, function), list(schema.shapes), theta, thaw=thaw)


def _trace_equation(model: Model, schema: Schema, layout: Layout) -> Traced:
    def call(model: Model, *args: Any) -> tuple[Array, ...]:
        value, loss = model.with_loss(*args)
        value = layout.flatten_equations(value)
        return (value,) if loss is None else (value, jnp.asarray(loss, layout.dtype))

    return trace_on_rows(model, schema, layout, call, thaw=True)


def _typed_shape(theta: Any) -> tuple[int, ...]:
    return (len(theta), *_typed_shape(theta[0])) if isinstance(theta, list | tuple) else ()


def _layout(theta: Any, dtype: Any) -> Layout:
    for leaf in jax.tree.leaves(theta):
        if is_traced(leaf) and not jnp.iscomplexobj(leaf):
            continue
        if is_traced(leaf) or not np.can_cast(np.asarray(leaf).dtype, np.longdouble):
            raise TypeError(f"θ must hold real numbers, not {leaf!r}.")
        if not np.all(np.isfinite(np.asarray(leaf))):
            raise ValueError("θ holds NaN or infinity.")
    if not (layout := Layout.of(theta, dtype)).size:
        raise ValueError("θ holds no parameters.")
    return layout


def _precision(leaves: list[Any]) -> Any:
    """The widest float among the data and θ; JAX's default if neither has one."""
    dtypes = [getattr(leaf, "dtype", None) for leaf in leaves if not getattr(leaf, "weak_type", 0)]
    floats = [dtype for dtype in dtypes if isinstance(dtype, np.dtype) and dtype.kind == "f"]
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *floats) if floats else float)
