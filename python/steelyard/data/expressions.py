"""Expressions over columns, such as `weight * (pt > 20)`, in the syntax of NumPy or of ROOT.

ROOT's tokens are translated, and Python's parser reads the result. It is never executed as Python: the syntax tree is
compiled to calls of the functions in `operations`, and any other syntax is rejected.
"""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.jagged import Jagged
from steelyard.data.operations import (
    FUNCTIONS,
    Operand,
    OperatorFunction,
    apply_arithmetic,
    apply_bitwise,
    compare_operands,
    describe_type,
    index_lists,
    is_numeric_mask,
    join_conditions,
    negate_condition,
    to_operand,
    widen_floats,
)

MAX_EXPRESSION_NODES = 500
"""This also bounds the recursion depth of compilation and evaluation."""

type ColumnValues = NDArray[Any] | Jagged
"""One value or one list for each row."""
type _CompiledNode = Callable[[Mapping[str, Operand]], Operand]

_EXPRESSION_SYNTAX = re.compile(
    r"""[-+*/%()<>=&|^~!`]|[\w\]]\[|\b(and|or|not)\s|^([Tt]rue|[Ff]alse|[\d.]+(e\d+)?|'.*'|".*")$"""
)
_NAME = r"[^\W\d]\w*((\.|::)[^\W\d]\w*)*"
_TOKEN = re.compile(
    rf"""(?P<literal> '[^']*' | "[^"]*" | (\d|\.\d)[\w.]* )
      | `(?P<quoted> [^`]+ )`
      | {_NAME} | && | \|\| | !(?!=) | \#""",
    re.VERBOSE,
)
_NAMESPACE = re.compile(r"^(np\.|numpy\.|math\.|ak\.|TMath::|std::|(ROOT::)?VecOps::)")
_INDEX_NAME = re.compile("idx|index|indices", re.IGNORECASE)
_PYTHON_TOKENS = {
    "and": "and",
    "or": "or",
    "not": "not",
    "&&": " and ",
    "||": " or ",
    "!": "~",
    "#": "?",  # a syntax error, where Python would start a comment
    **dict.fromkeys(("True", "true", "kTRUE"), "True"),
    **dict.fromkeys(("False", "false", "kFALSE"), "False"),
    **dict.fromkeys(("np.pi", "numpy.pi", "math.pi", "M_PI"), repr(np.pi)),
}
_UFUNCS: dict[type[ast.AST], np.ufunc] = {
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder,
    ast.Pow: np.power,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.LShift: np.left_shift,
    ast.RShift: np.right_shift,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_RANGE_RELATIONS = ({ast.Lt, ast.LtE}, {ast.Gt, ast.GtE})


@lru_cache(maxsize=1024)  # each call and each file resolves a model's definitions again
def parse_expression(text: str) -> Expression | None:
    """Parse a string that is not the name of a column. Return None if it has the syntax of a name nevertheless."""
    return Expression(text) if _EXPRESSION_SYNTAX.search(text) else None


class Expression:
    """Arithmetic, conditions and functions of columns and constants. Invalid syntax raises `ValueError`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: tuple[str, ...] = ()
        """The distinct columns that the expression reads, in order of appearance."""
        self.text_columns: set[str] = set()
        """The columns that are compared with a string literal."""
        try:
            self.tree = _parse_tree(text)
        except (SyntaxError, RecursionError, MemoryError) as error:
            # Text that was pasted from a web page may hold a no-break space or a curly quote.
            if str(error).startswith(("invalid character", "invalid non-printable")):
                raise self._make_error(f"it has an {str(error).partition(' (<')[0]}") from None
            hint = "; write a ? b : c as where(a, b, c)" if "?" in text else ""
            raise self._make_error(f"it is not valid{hint}") from None
        if sum(isinstance(node, ast.expr) for node in ast.walk(self.tree)) > MAX_EXPRESSION_NODES:
            raise self._make_error(f"it has more than {MAX_EXPRESSION_NODES} terms and operators")
        self._compiled = self._compile_node(self.tree, in_comparison=False)

    def compute_values(self, read_column: Callable[[str], ColumnValues], row_count: int) -> ColumnValues:
        """Compute one value or one list for each row. Integers and conditions are masked where they are null.

        Parameters
        ----------
        read_column
            Returns a column by name, in its input type. Its nulls may be NaN, None or masked entries.
        row_count
            The length of the result of a constant expression.
        """
        columns = {name: read_column(name) for name in self.columns}
        try:
            with np.errstate(all="ignore"):
                values = self._compiled({name: to_operand(column) for name, column in columns.items()})
        except (TypeError, ValueError, OverflowError) as error:
            types = ", ".join(f"{name} is {describe_type(column)}" for name, column in columns.items())
            raise self._make_error(f"{error} ({types})" if types else str(error)) from error
        return values if isinstance(values, Jagged) or np.ndim(values) else np.full(row_count, values)

    def _compile_node(self, node: ast.expr, in_comparison: bool) -> _CompiledNode:
        """Return `node` as a function of the columns. Floats are widened to 64 bits, except inside a comparison."""
        match node:
            case ast.Name(name):
                if name not in self.columns:
                    self.columns += (name,)
                return lambda columns: columns[name] if in_comparison else widen_floats(columns[name])
            case ast.Constant(int() as value) if value >= 2**64:
                raise self._make_error("it has an integer beyond 64 bits")
            case ast.Constant(int() | float() | str() as value):
                return lambda columns: value
        operation, operands = self._get_operation(node)
        in_comparison |= isinstance(node, ast.Compare)
        arguments = [self._compile_node(operand, in_comparison) for operand in operands]
        return lambda columns: operation(*[argument(columns) for argument in arguments])

    def _get_operation(self, node: ast.expr) -> tuple[OperatorFunction, Sequence[ast.expr]]:
        """Return the function that computes an inner node of the tree, and the nodes of its arguments."""
        match node:
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return negate_condition, [operand]
            case ast.UnaryOp(sign, operand):
                return partial(apply_arithmetic, _UFUNCS[type(sign)]), [operand]
            case ast.BinOp(op=ast.BitXor()):  # a power in ROOT, and an exclusive or in NumPy
                raise self._make_error("^ is ambiguous; write ** for a power, or != for an exclusive or")
            case ast.BinOp(left, operator, right) if ufunc := _UFUNCS.get(type(operator)):
                is_bitwise = isinstance(operator, ast.BitAnd | ast.BitOr | ast.LShift | ast.RShift)
                return partial(apply_bitwise if is_bitwise else apply_arithmetic, ufunc), [left, right]
            case ast.BoolOp(connective, conditions):
                return partial(join_conditions, _UFUNCS[type(connective)]), conditions
            case ast.Compare(ops=relations) if set(map(type, relations)) <= _UFUNCS.keys():
                return self._get_comparison(node)
            case ast.Call(ast.Name(name), arguments, []):
                return self._get_function(name, len(arguments)), arguments
            # The first alternative is Awkward's pt[:, 0].
            case ast.Subscript(lists, ast.Tuple([ast.Slice(None, None, None), index]) | index) if not isinstance(
                index, ast.Slice | ast.Tuple
            ):
                return _make_subscript(lists, index), [lists, index]
        raise self._make_error(f"{ast.unparse(node)[:60]!r} is not a column, a number, an operator or a function")

    def _get_comparison(self, node: ast.Compare) -> tuple[OperatorFunction, Sequence[ast.expr]]:
        """Validate one comparison, or a range such as `20 < pt <= 50`, and return it as `_get_operation` does."""
        operands, relations = [node.left, *node.comparators], list(map(type, node.ops))
        is_invalid_chain = len(relations) > 1 and not any(map(set(relations).issubset, _RANGE_RELATIONS))
        if is_invalid_chain or _lacks_brackets(node):
            raise self._make_error(
                "combine conditions with && and ||, or with & and |, each in brackets: (a > 1) & ~((b < 2) | (c == 3))"
            )
        if any(isinstance(operand, ast.Constant) and isinstance(operand.value, str) for operand in operands):
            self.text_columns |= {operand.id for operand in operands if isinstance(operand, ast.Name)}
        return partial(compare_operands, [_UFUNCS[relation] for relation in relations]), operands

    def _get_function(self, qualified_name: str, argument_count: int) -> OperatorFunction:
        name = _NAMESPACE.sub("", qualified_name).lower()
        if function := FUNCTIONS.get((name, argument_count)):
            return function
        arities = dict(FUNCTIONS.keys())
        if name not in arities:
            suggestions = get_close_matches(name, arities, n=1) or arities
            raise self._make_error(f"{qualified_name!r} is not a function; try {', '.join(suggestions)}")
        arity = arities[name]
        raise self._make_error(f"{qualified_name} takes {arity} argument{'s' * (arity != 1)}, got {argument_count}")

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(f"cannot compute {self.text[:200]!r}: {reason}")


def format_node(node: ast.expr, replacements: Mapping[str, str] | None = None) -> str:
    """Return a node of an `Expression.tree` as an expression, with each column in `replacements` replaced."""
    node = deepcopy(node)
    functions = {call.func for call in ast.walk(node) if isinstance(call, ast.Call)}
    for child in reversed(list(ast.walk(node))):  # children come before their parents
        match child:
            case ast.Name(name) if child not in functions:
                is_identifier = re.fullmatch(_NAME, name) and name not in _PYTHON_TOKENS
                child.id = (replacements or {}).get(name, name if is_identifier else f"`{name}`")
            case ast.Compare(left, _, comparators):
                # Python needs no brackets around `a & b` in a comparison, but `_lacks_brackets` does.
                child.left, *child.comparators = map(_bracket_bitwise, (left, *comparators))
    return ast.unparse(node)


def _parse_tree(text: str) -> ast.expr:
    """Parse `text`. A name is replaced by a placeholder meanwhile, so that it may be `pass` or `el.eta`."""
    names: dict[str, str] = {}

    def translate_token(token: re.Match[str]) -> str:
        if token["literal"] or token[0] in _PYTHON_TOKENS:
            return _PYTHON_TOKENS.get(token[0], token[0])
        placeholder = f"name{len(names)}"
        names[placeholder] = token["quoted"] or token[0]
        return f" {placeholder} "

    python_source = _TOKEN.sub(translate_token, " ".join(text.splitlines()))
    tree = ast.parse(python_source.strip(), mode="eval").body
    for node in ast.walk(tree):
        for field, value in ast.iter_fields(node):
            if field in ("id", "attr", "arg"):
                setattr(node, field, names.get(value, value))
    return tree


def _make_subscript(lists: ast.expr, index: ast.expr) -> OperatorFunction:
    """Return the function that computes `lists[index]`, and rejects an index that could be a mask of 0 and 1.

    A few rows of a true index column can look like a mask, so a name such as `Muon_jetIdx` declares it an index.
    """
    column = index
    while isinstance(column, ast.Subscript):
        column = column.value
    is_declared_index = isinstance(column, ast.Name) and _INDEX_NAME.search(column.id)

    def apply_subscript(values: Operand, indices: Operand) -> Operand:
        if not is_declared_index and is_numeric_mask(values, indices):
            lists_text, index_text = format_node(lists), format_node(index)
            operand = index_text if isinstance(column, ast.Name) else f"({index_text})"
            raise ValueError(
                f"{index_text} has a 0 or a 1 for each element of {lists_text}, so it could be a mask or indices; "
                f"write {lists_text}[{operand} != 0] for a mask, or take({lists_text}, {index_text}) for indices"
            )
        return index_lists(values, indices)

    return apply_subscript


def _lacks_brackets(comparison: ast.Compare) -> bool:
    """Return whether it is like `pt > 25 & trigger`, which Python reads as `pt > (25 & trigger)` and ROOT does not.

    Brackets leave no node in the tree. They show as an offset between an outer operand and the comparison's boundary.
    """
    first, (*inner, last) = comparison.left, comparison.comparators
    return (
        (_is_and_or(first) and first.col_offset == comparison.col_offset)
        or (_is_and_or(last) and last.end_col_offset == comparison.end_col_offset)
        or any(map(_is_and_or, inner))
    )


def _is_and_or(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _bracket_bitwise(node: ast.expr) -> ast.expr:
    return ast.Name(f"({ast.unparse(node)})") if _is_and_or(node) else node
