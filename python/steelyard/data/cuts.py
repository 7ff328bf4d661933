"""Split a cut into conditions, so that those on events can be applied separately from those on objects."""

import ast
from collections.abc import Iterable, Iterator
from itertools import dropwhile

from steelyard.data.expressions import format_node, parse_expression
from steelyard.data.names import Definitions, list_inputs


def join_cuts(cuts: Iterable[str | None]) -> str | None:
    """Return the conjunction of the distinct cuts, or None if there is none."""
    distinct = list(dict.fromkeys(filter(None, cuts)))
    if len(distinct) < 2:
        return next(iter(distinct), None)
    return " && ".join(f"({cut})" for cut in distinct)


def split_cut(cut: str, definitions: Definitions) -> list[str]:
    """Return the distinct conditions that `cut` is the conjunction of, also through the names that it defines."""
    if (expression := parse_expression(cut)) is not None:
        conditions = _iterate_conditions(expression.tree, definitions, is_flag=True)
        return list(dict.fromkeys(conditions))
    return _split_definition(cut, definitions) or [cut]


def _iterate_conditions(node: ast.expr, definitions: Definitions, *, is_flag: bool) -> Iterator[str]:
    """Yield the conditions of `node`. With `is_flag` it must be 0 or 1; otherwise, as beside `&&`, nonzero is true."""
    match node:
        case ast.BoolOp(ast.And(), operands):
            for operand in operands:
                yield from _iterate_conditions(operand, definitions, is_flag=False)
        case ast.BinOp(left, _, right) if _is_conjunction(node):
            for operand in (left, right):
                yield from _iterate_conditions(operand, definitions, is_flag=True)
        case ast.Name(name) if conditions := _split_definition(name, definitions):
            yield from conditions
        case _:
            is_boolean = is_flag or _is_condition(node)
            yield format_node(node if is_boolean else ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]))


def _split_definition(name: str, definitions: Definitions) -> list[str]:
    """Return the conditions of a defined conjunction, unless a later definition shadows one of its inputs."""
    if name not in definitions:
        return []
    shadowed = dropwhile(name.__ne__, definitions)
    inputs = list_inputs(definitions[name])
    if inputs == [definitions[name]] or not set(inputs).isdisjoint(shadowed):
        return []
    conditions = split_cut(definitions[name], definitions)
    return conditions if len(conditions) > 1 else []


def _is_conjunction(node: ast.BinOp) -> bool:
    """Return whether `node` is like `a & b` or `(a > 0) * (b > 0)`. `flags & 4` and `flags & (1 << 2)` test a bit."""
    operands = node.left, node.right
    if isinstance(node.op, ast.Mult):
        return all(map(_is_condition, operands))
    has_columns = all(any(isinstance(part, ast.Name) for part in ast.walk(operand)) for operand in operands)
    return isinstance(node.op, ast.BitAnd) and has_columns


def _is_condition(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not() | ast.Invert()):
            return True
    return isinstance(node, ast.BinOp) and _is_conjunction(node)
