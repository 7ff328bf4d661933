"""The distilled form: a sum of tables in one plain correction, from nodes that correctionlib 2.2 has.

Those nodes cannot add two tables. A compound correction can multiply them, but is called in another way, and cannot
apply a cap. So each numeric input is first replaced by its integer code. The edges of tables lie halfway between codes,
which leaves the fractional part of each input free to serve as a variable:

    the first input     is the accumulator, and holds the log ratio so far, divided by `_LOG_RANGE`
    each later input    may hold a residual, as its code divided by 2 `CODE_COUNT`

A table's value overwrites the second input, the temporary, in a scope that ends once it is added to the accumulator.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.data.schema import Feature
from steelyard.model.export.correctionlib.distillation import CODE_COUNT, CodeTable, TableSum
from steelyard.model.export.correctionlib.nodes import (
    MAX_EDGE,
    MIN_LOG_RATIO,
    Content,
    encode_input,
    format_number,
    make_binning,
    make_category,
    make_formula,
    make_multibinning,
    make_string_lookup,
    make_transform,
    replace_nonfinite,
)
from steelyard.model.export.correctionlib.residuals import CODES_PER_UNIT, CodedResidual
from steelyard.model.nodes import Grid

UNCHANGED = TableSum(0.0, 1.0, [])
_LOG_RANGE = 2048.0  # over twice any log ratio; a sum then has a rounding error of up to 3e-11 per table
_RESIDUAL_RANGE = 2.0**20  # the same for the partial results of a residual
_ROUNDED_X = "(x+6e15-6e15)"  # the spacing of float64 is 1 there
_FRACTION_OF_Y = "y-(y+6e15-6e15)"


class TableSumWriter:
    """Write sums of tables, whose columns are `features` and then `residuals`.

    `code_grids` give each feature's codes. The numeric features must outnumber the residuals, and be at least two.
    """

    def __init__(
        self, features: Sequence[Feature], code_grids: Sequence[Grid], residuals: Sequence[CodedResidual]
    ) -> None:
        self._features = features
        self._code_grids = code_grids
        self._names = [str(feature.name) for feature in features]
        self._accumulator, *others = (column for column, feature in enumerate(features) if not feature.is_text)
        self._temporary = others[0]
        self._residuals = list(zip(others, residuals, strict=False))  # each with the column that holds it

    def build_product(self, base: Content, addition: Content, max_ratio: float | None = None) -> Content:
        """Return `base` times exp(sum), where `addition` is a result of `build_addition`, or selects among several."""
        accumulator, temporary = self._names[self._accumulator], self._names[self._temporary]
        ratio = f"exp((x-{_ROUNDED_X})*{_LOG_RANGE})"
        if max_ratio:
            ratio = f"min({ratio},{format_number(max_ratio)})"
        content = make_transform(accumulator, addition, make_formula(ratio, accumulator))
        for column, residual in self._residuals:
            content = make_transform(self._names[column], self._build_residual(column, residual), content)
        for column in range(len(self._features)):
            if column != self._accumulator:
                content = self._encode_feature(column, content)
        # `base` reads the original inputs, so it is evaluated before the accumulator is replaced by its code.
        log_base = f"x+log(max(y,{format_number(np.exp(MIN_LOG_RATIO))}))/{_LOG_RANGE}"
        initial_value = self._encode_feature(self._accumulator, make_formula(log_base, accumulator, temporary))
        return make_transform(accumulator, make_transform(temporary, base, initial_value), content)

    def build_addition(self, table_sum: TableSum, sign: int = 1) -> Content:
        """Return the node whose value is the accumulator after `sign` times `table_sum` is added."""
        name = self._names[self._accumulator]
        update = f"x+y*{format_number(sign * table_sum.unit / _LOG_RANGE)}"
        steps: list[Content] = [make_formula(f"x+{format_number(sign * table_sum.offset / _LOG_RANGE)}", name)]
        steps += [self._build_step(self._accumulator, self._temporary, table, update) for table in table_sum.tables]
        return _chain_steps(name, steps)

    def _build_residual(self, column: int, residual: CodedResidual) -> Content:
        """Return the node whose value is the code of `column` plus the fraction that holds `residual`."""
        steps = []
        updates = f"x+y/{_RESIDUAL_RANGE}", f"{_ROUNDED_X}+(x-{_ROUNDED_X})*y"
        for tables, update in zip((residual.terms, residual.factors), updates, strict=True):
            for parent, values in tables.items():
                thresholds = np.flatnonzero(np.diff(values))
                table = CodeTable([parent], [thresholds], values[np.r_[thresholds, -1]])
                steps.append(self._build_step(column, self._accumulator, table, update))
        fraction = f"0.25+(x-{_ROUNDED_X})*{_RESIDUAL_RANGE * CODES_PER_UNIT / (2 * CODE_COUNT)}"
        steps.append(make_formula(f"{_ROUNDED_X}+min(max({fraction},0),0.499)", self._names[column]))
        return _chain_steps(self._names[column], steps)

    def _build_step(self, variable: int, temporary: int, table: CodeTable, update: str) -> Content:
        """Return the node that evaluates `update`, in which x is the column `variable` and y the value of `table`."""
        formula = make_formula(update, self._names[variable], self._names[temporary])
        return make_transform(self._names[temporary], self._build_table(table), formula)

    def _encode_feature(self, column: int, content: Content) -> Content:
        """Wrap `content` in the transforms that replace a number by its code, and reject a value with no ratio."""
        feature, grid = self._features[column], self._code_grids[column]
        if feature.is_text:
            identity = make_formula("x", name := self._names[self._accumulator])
            return make_transform(name, make_category(feature, lambda _: identity), content)
        *codes, missing_code = grid.values.tolist()
        rule = make_binning(self._names[column], np.r_[-MAX_EDGE, grid.cuts[0], MAX_EDGE], codes)
        return encode_input(feature, replace_nonfinite(feature, rule, [codes[0], missing_code, codes[-1]], content))

    def _build_table(self, table: CodeTable) -> Content:
        """Return the node that looks up `table`.

        Neither a string nor a residual can be an axis, so the bin of each is added to the temporary as a higher digit.
        """
        thresholds = dict(zip(table.columns, table.thresholds, strict=True))
        digit_columns = [c for c in thresholds if c >= len(self._features) or self._features[c].is_text]
        values = table.values
        if digit_columns and self._temporary not in thresholds:
            values, thresholds[self._temporary] = values[..., None], np.empty(0, np.intp)
        upper_edges = {c: np.r_[thresholds[c], CODE_COUNT - 1] + 0.5 for c in thresholds if c not in digit_columns}
        order = list(upper_edges)
        digit_rules = []
        for column in digit_columns:
            digit_value = upper_edges[self._temporary][-1] + 0.5
            digit_rules.append(self._build_digit_rule(column, thresholds[column], digit_value))
            digits = np.arange(len(thresholds[column]) + 1) * digit_value
            upper_edges[self._temporary] = np.add.outer(digits, upper_edges[self._temporary]).ravel()
            order.insert(list(upper_edges).index(self._temporary), column)
        content = make_multibinning(
            [self._names[column] for column in upper_edges],
            [np.r_[-0.5, edges] for edges in upper_edges.values()],
            values.transpose(list(map(list(thresholds).index, order))),
        )
        for rule in digit_rules:
            content = make_transform(self._names[self._temporary], rule, content)
        return content

    def _build_digit_rule(self, column: int, thresholds: NDArray[np.intp], digit_value: float) -> Content:
        """Return the temporary, plus `digit_value` for each of `thresholds` below a residual's or a string's code."""
        temporary = self._names[self._temporary]
        if column >= len(self._features):
            holder, _ = self._residuals[column - len(self._features)]
            steps = "+".join(f"({_FRACTION_OF_Y}>={bound})" for bound in ((thresholds + 1) / (2 * CODE_COUNT)).tolist())
            return make_formula(f"x+{digit_value:.0f}*({steps})", temporary, self._names[holder])
        *digits, missing_digit = np.searchsorted(thresholds, self._code_grids[column].values).tolist()
        rules = [make_formula(f"x+{digit * digit_value:.0f}", temporary) for digit in range(len(thresholds) + 1)]
        by_text = {"": missing_digit} | dict(zip(self._features[column].categories or (), digits, strict=False))
        default = digits[-1]  # the pool's, if there is one; invalid strings have been rejected
        contents = {text: rules[digit] for text, digit in by_text.items() if digit != default}
        return make_string_lookup(self._names[column], contents) | {"default": rules[default]}


def _chain_steps(name: str, steps: Sequence[Content]) -> Content:
    """Assign each of `steps` to the input `name` in turn. They form a balanced tree, since parsers limit nesting."""
    if len(steps) == 1:
        return steps[0]
    half = len(steps) // 2
    return make_transform(name, _chain_steps(name, steps[:half]), _chain_steps(name, steps[half:]))
