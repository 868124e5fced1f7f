"""JAX's primitives in NumPy, with XLA's answers at the edges."""

import functools
import operator
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from jax.lax import GatherScatterMode

from jaxroot.core.arrays import Array, PyTree, put
from jaxroot.core.tracing.graph import Node, Step

Rule: TypeAlias = Callable[..., PyTree]  # from a step's operands to its result, or a list of them

_SAME_NAME = "add abs sqrt square exp expm1 log log1p sign sin cos tan sinh cosh tanh floor ceil"
_PLAIN: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "gt": np.greater, "ge": np.greater_equal},
    **{"ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite},
    **{"pow": np.power, "asinh": np.arcsinh, "atanh": np.arctanh, "atan": np.arctan},
    **{"xor": np.bitwise_xor, "rem": np.fmod},
    **dict.fromkeys(["copy", "stop_gradient"], np.asarray),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    "erf": lambda x: scipy.special.erf(x),  # which is slow to import
    "erfc": lambda x: scipy.special.erfc(x),
    "lgamma": lambda x: scipy.special.gammaln(np.where(np.isinf(x), np.inf, x)),
    "digamma": lambda x: np.where(x == 0, np.nan, scipy.special.digamma(x)),
    "polygamma": lambda order, x: scipy.special.polygamma(order.astype(int), x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    **dict.fromkeys(["device_put", "optimization_barrier"], lambda *values: list(values)),
    "polynomial": lambda x, *c: functools.reduce(lambda total, one: total * x + one, c[::-1]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_REDUCTIONS: dict[str, np.ufunc] = {
    **{"reduce_sum": np.add, "reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or},
    **{"reduce_max": np.maximum, "reduce_min": np.minimum, "reduce_prod": np.multiply},
}
_RUNNING: dict[str, np.ufunc] = {
    **{"cumsum": np.add, "cumprod": np.multiply, "cumlogsumexp": np.logaddexp},
    **{"cummax": np.maximum, "cummin": np.minimum},
}


def rule_for(step: Step) -> Rule | None:
    """A primitive in NumPy. Its caller casts each result to its type."""
    if step.eqn.params.get("out_dtype") is not None:  # NumPy does not widen before it multiplies
        return None
    if step.name in _REDUCTIONS and step.inputs[0].size:
        return lambda x: _REDUCTIONS[step.name].reduce(x, tuple(step.eqn.params["axes"]))
    if step.name in _SHAPED:
        return _SHAPED[step.name](step)
    rule, shape = _PLAIN.get(step.name), step.outputs[0].shape
    if isinstance(rule, np.ufunc) and shape[1:] and shape[0] > shape[-1]:
        return functools.partial(rule, order="F")  # its inner loop is then the long one
    return rule


def rule_for_rows(step: Step, mapped: Sequence[bool]) -> Rule | None:
    """The same where the `mapped` operands and the result have a last axis of rows."""
    is_mapped_alone = not any(mapped[1:]) and step.name in _ON_LEADING_AXES
    if not (rule := rule_for(step)) or step.name == "dot_general" or is_mapped_alone:
        return rule
    if step.name in ("concatenate", "stack"):

        def join(*parts: Array) -> Array:
            rows = parts[mapped.index(True)].shape[-1]
            pairs = zip(parts, mapped, strict=True)
            return rule(*(x if own else x[..., None].repeat(rows, -1) for x, own in pairs))

        return join
    if step.name == "bitcast_convert_type" and step.inputs[0].shape == step.outputs[0].shape:
        return rule
    if step.name not in _ELEMENTWISE or step.eqn.primitive.multiple_results:
        return None
    plain = _PLAIN.get(step.name, rule)
    thin = [bool(node.shape) and not own for node, own in zip(step.inputs, mapped, strict=True)]
    if not any(thin):
        return plain
    return lambda *given: plain(
        *(x[..., None] if t else x for x, t in zip(given, thin, strict=True))
    )


def _transposed(x: Array, order: Sequence[int]) -> Array:
    return x.transpose(*order, *range(len(order), x.ndim))


def _bitcast(step: Step) -> Rule:
    (source,), (result,) = step.inputs, step.outputs
    if source.shape == result.shape:
        return lambda x: x.view(result.aval.dtype)
    return lambda x: np.ravel(x).view(result.aval.dtype).reshape(result.shape)


def _broadcast(step: Step) -> Rule:
    (source,), (result,) = step.inputs, step.outputs
    axes = step.eqn.params["broadcast_dimensions"]
    sizes, order = dict(zip(axes, source.shape, strict=True)), np.argsort(axes).tolist()
    thin = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))

    def broadcast(x: Array) -> Array:
        rows = x.shape[len(order) :]
        x = _transposed(x, order).reshape(thin + rows)
        return x if thin == result.shape else np.broadcast_to(x, result.shape + rows)

    return broadcast


def _convert(step: Step) -> Rule:
    dtype = step.outputs[0].aval.dtype
    if not (step.inputs[0].is_float and dtype.kind in "iu"):
        return np.asarray
    least, most = (np.array(x, dtype) for x in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return lambda x: np.where(x >= most, most, np.fmax(np.nan_to_num(x), least).astype(dtype))


def _cumulative(step: Step) -> Rule:
    axis, accumulate = step.eqn.params["axis"], _RUNNING[step.name].accumulate
    flipped = (axis,) * step.eqn.params["reverse"]
    return lambda x: np.flip(accumulate(np.flip(x, flipped), axis), flipped)


def _dot(step: Step) -> Rule:
    (x, y), (contracted, batched) = step.inputs, step.eqn.params["dimension_numbers"]
    left = list(string.ascii_lowercase[: len(x.shape)])
    right = list(string.ascii_uppercase[: len(y.shape)])
    for i, j in [*zip(*contracted, strict=True), *zip(*batched, strict=True)]:
        right[j] = left[i]
    free = [axis for axis in left + right if (left + right).count(axis) == 1]
    subscripts = "{}...,{}...->{}...".format(
        *map("".join, (left, right, [left[i] for i in batched[0]] + free))
    )
    dtype, axes = step.outputs[0].aval.dtype, len(left + right)

    def dot(x: Array, y: Array) -> Array:
        by_blas = x.size * y.size > 2**19 and not batched[0] and x.ndim + y.ndim < axes + 2
        return np.einsum(subscripts, np.asarray(x, dtype), np.asarray(y, dtype), optimize=by_blas)

    return dot


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    """XLA moves one that would reach past an end."""
    firsts = [max(min(int(i), n - k), 0) for i, n, k in zip(starts, x.shape, sizes, strict=False)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_slice(step: Step) -> Rule:
    return lambda x, *starts: x[_window(x, starts, step.outputs[0].shape)]


def _dynamic_update_slice(step: Step) -> Rule:
    return lambda x, part, *starts: put(x, _window(x, starts, part.shape), part)


class _Windows(NamedTuple):
    """What a gather reads or a scatter writes: a window of the operand for each index vector."""

    shape: tuple[int, ...]  # of the values, all windows together
    window_axes: tuple[int, ...]  # among the values' axes
    dropped: tuple[int, ...]  # the operand's axes along which a window is one entry
    indexed: tuple[int, ...]  # the operand's axis for each entry of an index vector
    batched: dict[int, int]  # the operand's axes that run along an axis of the indices

    @classmethod
    def of(cls, step: Step, values: Node) -> "_Windows":
        offsets, dropped, indexed, *batched = step.eqn.params["dimension_numbers"]
        return cls(values.shape, offsets, dropped, indexed, dict(zip(*batched, strict=True)))

    def places(self, operand: Array, indices: Array) -> tuple[tuple[Array, ...], Array]:
        """Each value's place once its window is moved inside; and whether it was inside."""
        grid = np.indices(self.shape, sparse=True)
        others = [grid[axis] for axis in range(len(grid)) if axis not in self.window_axes]
        offsets = (grid[axis] for axis in self.window_axes)
        places, is_inside = [], np.True_
        for axis, length in enumerate(operand.shape):
            if axis in self.batched:
                places.append(others[self.batched[axis]])
                continue
            offset = np.int32(0) if axis in self.dropped else next(offsets)
            start: Array = np.int32(0)
            if axis in self.indexed:
                start = np.expand_dims(indices[..., self.indexed.index(axis)], self.window_axes)
            inside = np.clip(start, 0, length - offset.size)
            places.append(inside + offset)
            is_inside = is_inside & (inside == start)
        return tuple(np.broadcast_to(x, self.shape) for x in places), is_inside


def _gather(step: Step) -> Rule:
    params, windows = step.eqn.params, _Windows.of(step, step.outputs[0])

    def gather(x: Array, indices: Array) -> Array:
        places, is_inside = windows.places(x, indices)
        fills = params["mode"] == GatherScatterMode.FILL_OR_DROP
        return np.where(is_inside, x[places], params["fill_value"]) if fills else x[places]

    return gather


def _scatter(step: Step) -> Rule:
    params, windows = step.eqn.params, _Windows.of(step, step.inputs[2])
    write: Callable[..., object] = np.add.at if step.name == "scatter-add" else operator.setitem

    def scatter(x: Array, indices: Array, values: Array) -> Array:
        places, is_inside = windows.places(x, indices)
        if params["mode"] != GatherScatterMode.CLIP and not is_inside.all():
            kept = np.broadcast_to(is_inside, values.shape)
            places, values = tuple(place[kept] for place in places), values[kept]
        write(x := np.array(x), places, values)
        return x

    return scatter


def _integer_pow(step: Step) -> Rule:
    """By products, as XLA does it. NumPy's `**` is many times slower, but for a square."""

    def power(x: Array, count: int) -> Array:
        if count < 0:
            return 1 / power(x, -count)
        return x**count if count < 3 else power(x * x, count // 2) * x ** (count % 2)

    return lambda x: power(x, step.eqn.params["y"])


def _iota(step: Step) -> Rule:
    shape, axis = step.outputs[0].shape, step.eqn.params["dimension"]
    return lambda: np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)


def _pad(step: Step) -> Rule:
    lows, highs, gaps = np.reshape(step.eqn.params["padding_config"], (-1, 3)).T
    before, wanted = np.maximum(lows, 0), step.outputs[0].shape
    shape = wanted + before - lows + np.maximum(-highs, 0)
    own = tuple(map(slice, before, before + step.inputs[0].shape * (gaps + 1), gaps + 1))
    kept = tuple(map(slice, before - lows, before - lows + wanted))

    def pad(x: Array, fill: Array) -> Array:
        whole = np.full((*shape, *x.shape[len(shape) :]), fill)
        whole[own] = x
        return whole[kept]

    return pad


def _platform_index(step: Step) -> Rule:
    """The CPU's branch, or else the default, which is the last."""
    platforms = step.eqn.params["platforms"]
    return lambda: next(i for i, names in enumerate(platforms) if not names or "cpu" in names)


def _reshape(step: Step) -> Rule:
    order = step.eqn.params.get("dimensions") if step.name == "reshape" else None
    shape, axes = step.outputs[0].shape, len(step.inputs[0].shape)
    return lambda x: (x if order is None else _transposed(x, order)).reshape(shape + x.shape[axes:])


def _select(step: Step) -> Rule:
    if step.inputs[0].aval.dtype == bool and len(step.inputs) == 3:
        return lambda flag, no, yes: np.where(flag, yes, no)
    return lambda which, *cases: np.choose(which, cases, mode="clip")


def _slice(step: Step) -> Rule:
    starts, stops, strides = map(step.eqn.params.get, ["start_indices", "limit_indices", "strides"])
    index = tuple(map(slice, starts, stops, strides or [1] * len(starts)))
    return lambda x: x[index]


def _split(step: Step) -> Rule:
    ends = np.cumsum(step.eqn.params["sizes"])[:-1]
    return lambda x: np.split(x, ends, step.eqn.params["axis"])


_SHAPED: dict[str, Callable[[Step], Rule]] = {
    **dict.fromkeys(_RUNNING, _cumulative),
    "argmax": lambda step: lambda x: x.argmax(*step.eqn.params["axes"]),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda step: lambda *parts: np.concatenate(parts, step.eqn.params["dimension"]),
    "convert_element_type": _convert,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "pad": _pad,
    "platform_index": _platform_index,
    "reshape": _reshape,
    "rev": lambda step: lambda x: np.flip(x, step.eqn.params["dimensions"]),
    "scatter": _scatter,
    "scatter-add": _scatter,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": lambda step: lambda *parts: np.stack(parts, step.eqn.params["axis"]),
    "transpose": lambda step: lambda x: _transposed(x, step.eqn.params["permutation"]),
    "unstack": lambda step: lambda x: np.moveaxis(x, step.eqn.params["axis"], 0),
}
_ELEMENTWISE = {*_PLAIN, "convert_element_type", "integer_pow", "select_n"}
# Their rules leave alone any further axes of the first operand.
_ON_LEADING_AXES = {*_REDUCTIONS, *_RUNNING, "argmax", "broadcast_in_dim", "dynamic_slice", "pad"}
_ON_LEADING_AXES |= {"reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
