"""The operators and functions of expressions.

They follow NumPy, except where that would silently give an unintended result: conditions add as integers, integers
neither wrap nor lose their sign, and nulls propagate. Conditions follow SQL's three-valued logic.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.jagged import Jagged, apply_elementwise, broadcast_to_elements
from steelyard.data.times import find_common_time_zone, get_time_zone, parse_literal, with_time_zone

type Operand = Any
"""An array, a `Jagged` or a scalar. A null is NaN in floats, NaT in times, "" in strings, and otherwise masked."""
type OperatorFunction = Callable[..., Operand]

_KIND_BY_DTYPE_CODE = {"b": "condition", "i": "integer", "u": "integer", "f": "float", "m": "time", "M": "time"}
_INTEGRAL_KINDS = {"condition", "integer"}
_INTEGER_UFUNCS = (
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.negative, np.positive, np.absolute),
    *(np.sign, np.minimum, np.maximum, np.square),
)
_TIME_UFUNCS = (np.add, np.subtract, np.true_divide, np.absolute, np.minimum, np.maximum)


def _map_over_lists(operation: OperatorFunction) -> OperatorFunction:
    """Extend an operation on flat operands to jagged ones. Scalar arguments, such as a ufunc, are passed through."""
    return partial(apply_elementwise, operation)


@_map_over_lists
def to_operand(column: NDArray[Any]) -> Operand:
    """Convert the nulls of a column, which may be NaN, None or masked, to the convention of `Operand`."""
    if column.dtype.kind not in "OSUT":
        return _set_nulls(np.asarray(column), np.ma.getmask(column))
    cells = np.asarray(np.char.decode(column, "utf-8") if column.dtype.kind == "S" else column, object)
    is_null = np.ma.getmaskarray(column) | (cells == None) | (cells != cells)  # noqa: E711  (elementwise)
    if not is_null.all() and isinstance(cells[is_null.argmin()], str):
        return np.where(is_null, "", cells)
    return np.array(np.where(is_null, np.nan, cells).tolist())


def describe_type(column: NDArray[Any] | Jagged) -> str:
    if isinstance(column, Jagged):
        return f"a list of {describe_type(column.values)}"
    return "text" if _get_kind(to_operand(column)) == "string" else str(column.dtype)


@_map_over_lists
def widen_floats(operand: Operand) -> Operand:
    return operand.astype(np.float64, copy=False) if _get_kind(operand) == "float" else operand


@_map_over_lists
def negate_condition(operand: Operand) -> Operand:
    condition = _to_condition(operand)
    return _set_nulls(np.logical_not(np.ma.getdata(condition)), _find_nulls(condition))


@_map_over_lists
def join_conditions(connective: np.ufunc, *operands: Operand) -> Operand:
    """Apply `np.logical_and` or `np.logical_or`. The result is null only if it depends on a null operand."""
    conditions = list(map(_to_condition, operands))
    identity = bool(connective.identity)
    result = reduce(connective, [_fill_condition(condition, identity) for condition in conditions])
    nulls = _find_nulls(*conditions)
    return _set_nulls(result, nulls & (result == identity)) if np.any(nulls) else result


@_map_over_lists
def apply_arithmetic(ufunc: np.ufunc, *operands: Operand) -> Operand:
    """Apply `ufunc` to times or to integers if its result is exact there, and otherwise to floats."""
    kinds = set(map(_get_kind, operands))
    if kinds == {"time"} and ufunc in _TIME_UFUNCS:
        return with_time_zone(ufunc(*operands), find_common_time_zone(*operands))
    if kinds <= _INTEGRAL_KINDS and ufunc in _INTEGER_UFUNCS:
        return _apply_to_integers(ufunc, *operands)
    result = ufunc(*_to_floats(*operands))
    if np.ndim(result):
        return result
    if ufunc is np.power and kinds == {"integer"} and operands[1] >= 0 and abs(result) < 2**63:
        return pow(*operands)  # exact, as `event % 2**32` requires
    return result.item()  # a Python scalar is weakly typed: it takes the precision of the other operand


@_map_over_lists
def apply_bitwise(ufunc: np.ufunc, *operands: Operand) -> Operand:
    """Apply `ufunc` to the bits of integers. Otherwise & and | join conditions, which may be columns of 0 and 1."""
    if set(map(_get_kind, operands)) == {"integer"} or ufunc in (np.left_shift, np.right_shift):
        return _apply_to_integers(ufunc, *operands)
    for operand in operands:
        if _get_kind(operand) != "condition" and not (np.ndim(operand) and _is_binary(operand)):
            raise TypeError("& and | join two conditions or two integers; compare a number first, as in (n > 0) & ok")
    return join_conditions(np.logical_and if ufunc is np.bitwise_and else np.logical_or, *operands)


def compare_operands(relations: Sequence[np.ufunc], *operands: Operand) -> Operand:
    """Evaluate a chain of comparisons such as `20 < pt <= 50`, with a relation between each two `operands`."""
    conditions = map(_compare_pair, relations, operands, operands[1:], strict=False)
    return reduce(partial(join_conditions, np.logical_and), conditions)


@_map_over_lists
def _compare_pair(relation: np.ufunc, left: Operand, right: Operand) -> Operand:
    """Compare two operands, and floats in the lower of their precisions. A comparison with a null is null."""
    pair = left, right
    if relation in (np.equal, np.not_equal) and any(isinstance(operand, str) and not operand for operand in pair):
        return relation(*map(_is_missing, pair))  # a comparison with '' tests for a missing string
    kinds, nulls = set(map(_get_kind, pair)), _find_nulls(*pair)
    if "time" in kinds and kinds <= {"time", "string"}:
        zone = get_time_zone(left) or get_time_zone(right)
        left, right = (parse_literal(operand, zone) if _get_kind(operand) == "string" else operand for operand in pair)
        find_common_time_zone(left, right)
    elif "string" in kinds and len(kinds) > 1 and any(_is_missing(operand).all() for operand in pair):
        return _set_nulls(np.zeros(np.broadcast(*pair).shape, bool), nulls)  # a column of nulls has no type
    elif kinds == {"float"} and all(map(np.ndim, pair)):
        dtype = min(left.dtype, right.dtype)
        left, right = (operand.astype(dtype, copy=False) for operand in pair)
    elif kinds <= _INTEGRAL_KINDS:
        left, right = map(np.ma.getdata, pair)
    elif kinds != {"string"}:
        left, right = _to_floats(*pair)
    return _set_nulls(relation(left, right), nulls)


@_map_over_lists
def _select_branch(condition: Operand, *branches: Operand) -> Operand:
    """Compute `where(condition, if_true, if_false)`. The result is null where `condition` is."""
    condition = _to_condition(condition)
    select: OperatorFunction = partial(np.where, np.ma.getdata(condition))
    kinds, nulls = set(map(_get_kind, branches)), _find_nulls(condition)
    if kinds <= _INTEGRAL_KINDS:
        remove_mask: OperatorFunction = _to_int64 if "integer" in kinds else np.ma.getdata
        values = select(*map(remove_mask, branches))
        nulls = nulls | select(*map(_find_nulls, branches))
    elif kinds == {"string"}:
        values = np.asarray(select(*branches), object)
    elif kinds == {"time"}:
        values = with_time_zone(select(*branches), find_common_time_zone(*branches))
    else:
        values = select(*_to_floats(*branches))
    return _set_nulls(values, nulls)


@_map_over_lists
def _is_missing(operand: Operand) -> Operand:
    return np.full(np.shape(operand), _find_nulls(operand))


def index_lists(lists: Operand, index: Operand) -> Operand:
    """Compute `lists[index]` in each row, where `index` is a mask over the elements, an integer or a list of integers.

    An index out of range gives a null. Only a constant counts from the end: in a column, -1 means "no element".
    """
    _require_lists(lists, "[]")
    flat_index = index.values if isinstance(index, Jagged) else index
    if isinstance(flat_index, Jagged) or _get_kind(flat_index) not in _INTEGRAL_KINDS:
        raise TypeError("[] takes integers or a condition")
    if _get_kind(flat_index) == "condition":
        return _apply_mask(lists, broadcast_to_elements(index, lists.counts))

    def get_elements(offset: Operand, start: Operand, count: Operand) -> Operand:
        offset = offset + count if np.ndim(offset) == 0 and offset < 0 else offset
        offsets = _to_int64(offset)
        exists = (offsets >= 0) & (offsets < count)
        if np.ma.is_masked(offset):
            exists &= ~offset.mask
        return _scatter_values(lists.values[(start + offsets)[exists]], exists)

    return apply_elementwise(get_elements, index, lists.offsets[:-1], lists.counts)


def is_numeric_mask(lists: Operand, index: Operand) -> bool:
    """Return whether `index` has a number for each element of `lists`, and these are all 0 or 1."""
    if not (isinstance(lists, Jagged) and isinstance(index, Jagged) and np.array_equal(index.counts, lists.counts)):
        return False
    values = index.values
    if isinstance(values, Jagged) or _get_kind(values) not in ("integer", "float"):
        return False
    return _is_binary(values) and not _is_missing(values).all()


def _take_elements(lists: Operand, indices: Operand) -> Operand:
    return index_lists(lists, _require_lists(indices, "the second argument of take"))


def _apply_mask(lists: Jagged, mask: Operand) -> Jagged:
    """Keep the elements where `mask` is true. Where it is null, the element and the length of its list become null."""
    is_selected = np.broadcast_to(_fill_condition(mask, True), len(lists.values))
    indices = np.flatnonzero(is_selected)
    counts = np.diff(np.searchsorted(indices, lists.offsets))
    selected = Jagged(counts, lists.values[indices], lists.is_length_unknown)
    if not np.ma.is_masked(mask):
        return selected
    is_known = ~mask.mask[is_selected]
    values = _scatter_values(selected.values[np.flatnonzero(is_known)], is_known)
    has_unknown = selected.reduce_rows(np.logical_or, ~is_known)
    return Jagged(counts, values, has_unknown | lists.is_length_unknown)


def _apply_reduction(name: str, operand: Operand) -> Operand:
    """Reduce all the elements of each row, at any depth of nesting, to one value."""
    return _REDUCTIONS[name](_require_lists(operand, f"{name} of one argument").flatten_lists())


def _reduce_floats(ufunc: np.ufunc, lists: Jagged) -> Operand:
    return lists.reduce_rows(ufunc, widen_floats(*_to_floats(lists.values)))


def _compute_sum(lists: Jagged) -> Operand:
    float_sum = _reduce_floats(np.add, lists)
    if _get_kind(lists.values) == "float":
        return float_sum
    if np.any(np.abs(float_sum) >= 2.0**63):
        raise OverflowError("it overflows 64-bit integers; to compute in floats, write sum(1.0 * ...)")
    return _set_nulls(lists.reduce_rows(np.add, _to_int64(lists.values)), np.isnan(float_sum))


def _compute_extremum(ufunc: np.ufunc, lists: Jagged) -> Operand:
    """Return the maximum or the minimum of each row, which is null if the row is empty or has a null."""
    if _get_kind(lists.values) == "string":
        raise TypeError("it uses a string as a number")
    extremum = lists.reduce_rows(ufunc, np.ma.getdata(lists.values))
    has_null = lists.reduce_rows(np.logical_or, np.ma.getmaskarray(lists.values))
    return _set_nulls(extremum, has_null | (lists.counts == 0))


def _compute_any(lists: Jagged) -> Operand:
    """Return true for a row with a true element, and otherwise null if it has a null."""
    conditions = _to_condition(lists.values)
    result = lists.reduce_rows(np.logical_or, _fill_condition(conditions, False))
    if not np.ma.is_masked(conditions):
        return result
    return _set_nulls(result, lists.reduce_rows(np.logical_or, conditions.mask) & ~result)


def _compute_all(lists: Jagged) -> Operand:
    return negate_condition(_compute_any(negate_condition(lists)))


def _count_elements(lists: Operand) -> Operand:
    return _set_nulls(_require_lists(lists, "len").counts, lists.is_length_unknown)


def _require_lists(operand: Operand, operation_name: str) -> Jagged:
    if not isinstance(operand, Jagged):
        raise TypeError(f"{operation_name} needs a list in each row")
    return operand


def _scatter_values(values: Operand, mask: NDArray[np.bool_]) -> Operand:
    """Put `values` in the rows where `mask` is true. The other rows get a null, or an empty list if they are lists."""
    if isinstance(values, Jagged):
        return Jagged(np.ma.filled(_scatter_values(values.counts, mask), 0), values.values)
    result = np.ma.array(np.zeros(len(mask), values.dtype), mask=True)
    result[mask] = values
    return to_operand(result)


def _get_kind(operand: Operand) -> str:
    return _KIND_BY_DTYPE_CODE.get(np.asarray(operand).dtype.kind, "string")


def _to_condition(operand: Operand) -> Operand:
    """Return where a condition is true or a number is not zero, masked where it is null."""
    if _get_kind(operand) == "condition":
        return operand
    return _set_nulls(_to_floats(operand)[0] != 0, _find_nulls(operand))


def _to_floats(*operands: Operand) -> list[Operand]:
    """Convert numbers to the float type that NumPy would give their result, with nulls as NaN."""
    if invalid_kinds := set(map(_get_kind, operands)) & {"string", "time"}:
        raise TypeError(f"it uses a {invalid_kinds.pop()} as a number")
    columns = list(filter(np.ndim, operands))
    dtype = np.result_type(np.float32, *columns) if "float" in map(_get_kind, columns) else np.float64
    return [
        np.ma.filled(operand.astype(dtype, copy=False), np.nan) if np.ndim(operand) else float(operand)
        for operand in operands
    ]


def _to_int64(operand: Operand) -> NDArray[np.int64]:
    if _get_kind(operand) not in _INTEGRAL_KINDS:
        raise TypeError("a shift takes integers")
    values = np.asarray(np.ma.filled(operand, 0))
    if values.dtype == np.uint64 and np.any(values >> 63):
        raise OverflowError("integers of 2^63 or more can only be compared")
    return values.astype(np.int64, copy=False)


def _apply_to_integers(ufunc: np.ufunc, *operands: Operand) -> Operand:
    """Apply `ufunc` in int64. The result is null where an operand is null, or a divisor is zero."""
    integers = list(map(_to_int64, operands))
    result, nulls = ufunc(*integers), _find_nulls(*operands)
    if ufunc in (np.floor_divide, np.remainder):
        nulls = nulls | (integers[1] == 0)
    elif ufunc not in (np.bitwise_and, np.bitwise_or, np.right_shift):
        # A result that wrapped is off by a multiple of 2^64, which the same operation in floats reveals.
        if ufunc is np.left_shift:
            estimate = integers[0] * 2.0 ** integers[1]
        else:
            estimate = ufunc(*[1.0 * integer for integer in integers])
        if np.any((np.abs(estimate - result) > 2.0**62) & ~nulls):
            raise OverflowError("it overflows 64-bit integers; to compute in floats, start with 1.0 *")
    return _set_nulls(result, nulls)


def _fill_condition(condition: Operand, fill_value: bool) -> Operand:
    """Replace nulls as `np.ma.filled` does, but without a branch for each row."""
    if not np.ma.is_masked(condition):
        return np.ma.getdata(condition)
    return condition.data | condition.mask if fill_value else condition.data & ~condition.mask


def _is_binary(operand: Operand) -> bool:
    """Return whether every number that is not null is 0 or 1."""
    (numbers,) = _to_floats(operand)
    return bool(np.all((numbers == 0) | (numbers == 1) | np.isnan(numbers)))


def _find_nulls(*operands: Operand) -> Operand:
    """Return where any operand is null, or a scalar False if none is."""
    nulls: Operand = np.False_
    for operand in operands:
        match _get_kind(operand):
            case "float" | "time":
                is_null = np.isnan(operand)
            case "string":
                is_null = operand == ""
            case _:
                is_null = np.ma.getmask(operand)
        if np.any(is_null):
            nulls = is_null if nulls is np.False_ else nulls | is_null
    return nulls


def _set_nulls(values: Operand, nulls: Operand) -> Operand:
    """Return `values` with the null of their type where `nulls` is true. A 0-D result becomes a Python scalar."""
    if np.ndim(values) == 0:
        return np.nan if nulls else np.asarray(values).item()
    if not np.any(nulls):
        return values
    masked = np.ma.array(values, mask=np.broadcast_to(nulls, values.shape))
    if _get_kind(values) in _INTEGRAL_KINDS:
        return masked
    null: Any = np.array("" if values.dtype == object else None, values.dtype)  # None becomes NaN or NaT
    return masked.filled(null)


_NUMPY_NAMES = (
    *("abs", "sign", "floor", "ceil", "trunc", "sqrt", "square", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh", "arcsinh", "arccosh"),
    *("arctanh", "hypot", "power", "fmod", "minimum", "maximum", "isinf", "isfinite"),
)
_UFUNCS = {alias: getattr(np, name) for name in _NUMPY_NAMES for alias in (name, name.replace("arc", "a"))}
_UFUNCS.update(fabs=np.abs, pow=np.power, sq=np.square, min=np.minimum, max=np.maximum, finite=np.isfinite)
_REDUCTIONS: dict[str, OperatorFunction] = {
    "sum": _compute_sum,
    "max": partial(_compute_extremum, np.maximum),
    "min": partial(_compute_extremum, np.minimum),
    "any": _compute_any,
    "all": _compute_all,
    "prod": partial(_reduce_floats, np.multiply),
}
FUNCTIONS: dict[tuple[str, int], OperatorFunction] = {
    **{(name, 1): partial(_apply_reduction, name) for name in _REDUCTIONS},
    **{(name, ufunc.nin): partial(apply_arithmetic, ufunc) for name, ufunc in _UFUNCS.items()},
    ("len", 1): _count_elements,
    ("num", 1): _count_elements,
    ("where", 3): _select_branch,
    ("take", 2): _take_elements,
    ("isnan", 1): _is_missing,
    ("pi", 0): lambda: np.pi,
}
"""The functions by name and argument count. The names are NumPy's, and ROOT's in lower case."""
