"""Resolve a user's strings to columns, defined names and expressions of those, in tables and in files."""

import ast
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Real
from types import MappingProxyType
from typing import Any

from steelyard.data.expressions import ColumnValues, Expression, format_node, parse_expression
from steelyard.exceptions import OptionError

MAX_DEFINITION_DEPTH = 100
"""The longest chain of definitions in which each reads the one before. They are evaluated recursively."""
_MAX_LISTED_NAMES = 40
_MAX_SIMILAR_NAMES = 6

type Name = str | int
"""A column's name, an expression over columns, or a column's index in an array."""
type Definitions = Mapping[str, str]
"""An expression for each name. Its scope is the input's columns and the preceding definitions."""


@dataclass(frozen=True, eq=False)
class ResolvedExpression:
    """An expression, and the column or expression that each of its names refers to."""

    expression: Expression
    inputs: Mapping[str, ResolvedName]


type ResolvedName = str | ResolvedExpression
"""A string is a column of the input."""
type ResolvedNames = Mapping[str, ResolvedName]


def resolve_names(
    texts: Iterable[str],
    definitions: Definitions,
    has_column: Callable[[str], object],
    get_column: Callable[[str], ResolvedName],
    owner: str,
) -> ResolvedNames:
    """Resolve each of `texts`. A definition takes precedence over a column, and a column over an expression.

    Only the definitions that are used need their columns.

    Parameters
    ----------
    has_column, get_column
        Test for a column of the input, and resolve one. `get_column` raises `ValueError` for any other name.
    owner
        The name of the input in error messages.
    """
    indices = {name: index for index, name in enumerate(definitions)}
    resolved: dict[str, ResolvedName] = {}

    def resolve_name(name: str, visible_count: int) -> ResolvedName:
        if indices.get(name, visible_count) >= visible_count:
            return get_column(name)
        if name not in resolved:
            text = definitions[name]
            try:
                resolved[name] = resolve_text(text, indices[name])
            except ValueError as error:
                hint = f"; a string constant needs inner quotes, as in \"'{text}'\"" if text.isalnum() else ""
                raise OptionError(*error.args, f"\nThat is in the definition of {name!r}{hint}") from error
        return resolved[name]

    def resolve_text(text: str, visible_count: int) -> ResolvedName:
        is_name = indices.get(text, visible_count) < visible_count or has_column(text)
        try:
            expression = None if is_name else parse_expression(text)
        except ValueError as error:
            raise ValueError(f"{owner} has no column of this name, and {error}") from error
        if expression is None:
            return resolve_name(text, visible_count)
        return ResolvedExpression(expression, {name: resolve_name(name, visible_count) for name in expression.columns})

    return {text: resolve_text(text, len(definitions)) for text in texts}


def resolve_table_names(
    texts: Iterable[Any],
    names: Sequence[Name],
    definitions: Definitions,
    owner: str,
    aliases: Mapping[str, str] = MappingProxyType({}),
) -> Mapping[Any, ResolvedName]:
    """Resolve each of `texts` in a table that has the columns `names`, and is read with a fit's `definitions`.

    `aliases` maps further names to the columns that they refer to.
    """

    def has_column(name: str) -> bool:
        return name in aliases or name in names

    def get_column(name: str) -> str:
        if not has_column(name):
            raise ValueError(describe_missing_column(owner, name, names))
        return name if name in names else aliases[name]

    merged = merge_definitions(definitions, {}, has_column)
    return resolve_names(texts, merged, lambda name: has_column(name) or not isinstance(name, str), get_column, owner)


def evaluate_name(
    name: ResolvedName,
    read_column: Callable[[str], ColumnValues],
    row_count: int,
    cache: dict[ResolvedName, ColumnValues],
) -> ColumnValues:
    """Return the values of a column or an expression. `cache` holds those of the names that were evaluated before."""
    if name not in cache:
        if isinstance(name, ResolvedExpression):
            inputs = {key: evaluate_name(value, read_column, row_count, cache) for key, value in name.inputs.items()}
            cache[name] = name.expression.compute_values(inputs.__getitem__, row_count)
        else:
            cache[name] = read_column(name)
    return cache[name]


def list_dependencies(names: Iterable[ResolvedName]) -> list[ResolvedName]:
    """Return `names` and everything that they are computed from, each once, in breadth-first order."""
    visited: dict[ResolvedName, None] = {}
    queue = deque(names)
    while queue:
        if (name := queue.popleft()) not in visited:
            visited[name] = None
            queue.extend(name.inputs.values() if isinstance(name, ResolvedExpression) else ())
    return list(visited)


def list_source_columns(names: Iterable[ResolvedName]) -> list[str]:
    """Return the input's columns that `names` read."""
    return [name for name in list_dependencies(names) if not isinstance(name, ResolvedExpression)]


def require_distinct_names(names: Iterable[Name], owner: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{owner} has column {name!r} {count} times; names must be distinct")


def describe_missing_column(owner: str, name: Name, names: Sequence[Name]) -> str:
    """Return the error message for a column that is not among `names`, with the most similar of them."""
    name_by_key = {str(other).lower(): other for other in names}
    key = str(name).lower()
    closest = get_close_matches(key, name_by_key, n=1)
    hint = f" (did you mean {name_by_key[closest[0]]!r}?)" if closest else ""
    qualifier = ""
    if len(names) > _MAX_LISTED_NAMES:
        qualifier = f" {len(names):,}, such as"
        names = [name_by_key[similar] for similar in get_close_matches(key, name_by_key, _MAX_SIMILAR_NAMES, cutoff=0)]
    return f"{owner} has no column {name!r}{hint}; it has{qualifier}: {', '.join(map(str, names))}"


def validate_definitions(define: Mapping[str, str | float]) -> dict[str, str]:
    """Return the argument `define` with each value as a string."""
    if not isinstance(define, Mapping):
        raise TypeError(f"define must be a dict from names to expressions, got {type(define).__name__}")
    depths: dict[str, int] = {}
    for name, value in define.items():
        if not (isinstance(name, str) and isinstance(value, str | Real)):
            raise TypeError(f"define must map names to expressions or numbers, got {name!r}: {value!r}")
        depths[name] = 1 + max((depths.get(input_name, 0) for input_name in list_inputs(str(value))), default=0)
        if depths[name] > MAX_DEFINITION_DEPTH:
            raise ValueError(
                f"define may chain at most {MAX_DEFINITION_DEPTH} definitions, each reading the one before, and "
                f"{name!r} is number {depths[name]} of such a chain; merge some into one expression"
            )
    return {name: str(value) for name, value in define.items()}


def merge_definitions(
    fitted: Definitions, overrides: Definitions, has_column: Callable[[str], object]
) -> dict[str, str]:
    """Return the definitions for rows that a model is applied to: the fit's, overridden by `overrides`.

    Where the rows have a defined column but not its inputs, it is precomputed, and is used unchanged.
    """
    if overrides.keys() >= fitted.keys():
        return dict(overrides)
    # Both keep their order. Each of `overrides` comes as early as it can, so that the fit's can read a renamed column.
    merged: dict[str, str] = {}
    pending = dict(fitted)
    for name, text in overrides.items():
        while not pending.keys().isdisjoint([name, *list_inputs(text)]):
            first = next(iter(pending))
            merged[first] = overrides.get(first, pending.pop(first))
        merged[name] = text
    merged |= pending

    computable = set(overrides)
    for name, text in merged.items():
        inputs = [text] if has_column(text) else list_inputs(text)
        if all(input_name in computable or has_column(input_name) for input_name in inputs):
            computable.add(name)
    # Any other definition that lacks its inputs raises an error only if it is used.
    return {name: text for name, text in merged.items() if name in computable or not has_column(name)}


def inline_definitions(text: str, definitions: Definitions) -> str:
    """Return `text` with each defined name replaced by its definition, so that it reads only the input's columns."""
    for name, body in reversed(list(definitions.items())):
        if text == name:
            text = body
        elif name in list_inputs(text):
            text = format_node(Expression(text).tree, {name: body if body.isidentifier() else f"({body})"})
    return text


def list_factors(text: str, *, with_divisors: bool = True) -> list[str]:
    """Return the names that `text` is a product of: `a` and `b` for `2 * abs(a) / b * (c > 0)`."""
    if list_inputs(text) == [text]:
        return [text]
    factors, nodes = [], [Expression(text).tree]
    while nodes:
        match nodes.pop():
            case ast.Name(name):
                factors.append(name)
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                nodes += [left, right] if with_divisors or isinstance(operator, ast.Mult) else [left]
            case ast.UnaryOp(ast.USub(), operand) | ast.Call(ast.Name("abs" | "sign"), [operand]):
                nodes.append(operand)
    return factors


def list_inputs(text: str) -> list[str]:
    """Return the names in an expression, or `text` itself if it is not an expression."""
    try:
        expression = parse_expression(text)
    except ValueError:  # it may be the name of a column, such as "mass (GeV)"
        return [text]
    return [text] if expression is None else list(expression.columns)
