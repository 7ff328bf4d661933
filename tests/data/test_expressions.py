import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.data.expressions import Expression, format_node, parse_expression

T, F = True, False
COLUMNS = {
    "pt": np.array([10.0, 30.0, np.nan], np.float32),
    "wp": np.array([0.1, 0.2, -999.9], np.float32),
    "wp64": np.array([0.1, 0.3, -999.9]),
    "q": np.array([1, -1, 1], np.int8),
    "sum": np.array([1, 2, 3], np.uint32),
    "event": np.array([2**53 + 1, 2**53 + 2, 2**53 + 3]),
    "hash": np.array([2**63 + 1, 2**63 + 2, 0], np.uint64),
    "nullable": np.ma.array([2**53 + 1, 0, 4], mask=[F, T, F]),
    "ok": np.array([T, F, T]),
    "bad": np.array([0, 1, 0]),
    "pass": np.array([1, 0, 1]),
    "trig": np.array([T, None, F], object),
    "el.eta": np.array([-1.0, -2.0, 1.0]),
    "mass (GeV)": np.array([1.0, 2.0, 3.0]),
    "zone": np.array(["EB", "EE", None], object),
    "when": np.array(["2013-01-01T10", "2013-07-01", "NaT"], "datetime64[us]"),
}


def evaluate_expression(text):
    return Expression(text).compute_values(COLUMNS.__getitem__, 3).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-q * sum / 2", [-0.5, 1, -1.5]),
        ("(pt > 20) | ~ok", [F, T, None]),
        ("where(isnan(pt), 0, np.sqrt(pt + 6))", [4, 6, 0]),
        ("event % 2 == 1", [T, F, T]),
        ("zone == 'EB'", [T, F, None]),
        ("zone == ''", [F, F, T]),
        ("'' != zone", [T, T, F]),
        ("zone != 'a && b!'", [T, T, None]),
        ("ok * 10 ** -sum", [0.1, 0, pytest.approx(0.001)]),
        ("(sum & 2) != 0", [F, T, T]),
        ("2 == (sum & 2)", [F, T, T]),
        ("pt != 10", [F, T, None]),
        ("1", [1, 1, 1]),
        ("9**9**9**9 > 0", [T] * 3),
        ("0 < sum <= 2", [T, T, F]),
        ("when < '2013-06-01'", [T, F, None]),
        ("abs(el.eta) < 1.5", [T, F, T]),
        ("pass == 1", [T, F, T]),
        ("`mass (GeV)` * 2", [2, 4, 6]),
    ],
)
def test_expression_values(text, expected):
    assert evaluate_expression(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("wp > 0.1", [F, T, F]),
        ("wp != -999.9", [T, T, F]),
        ("abs(wp) <= 0.1", [T, F, F]),
        ("wp - 0.1 > 0", [F, T, F]),
        ("wp * q > 1 / 10", [F, F, F]),
        ("wp > sqrt(0.01)", [F, T, F]),
        ("where(ok, wp, 0) == 0.1", [T, F, F]),
        ("wp == wp64", [T, F, T]),
        ("wp64 > 0.1 - 1e-12", [T, T, F]),
    ],
)
def test_comparison_uses_column_precision(text, expected):
    assert evaluate_expression(text) == expected


def test_values_are_computed_in_64_bits():
    assert evaluate_expression("wp * 1e300 / 3") == (COLUMNS["wp"].astype(float) * 1e300 / 3).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(sum > 0) + (sum > 1) + (sum > 2)", [1, 2, 3]),
        ("(sum > 0) + (sum > 1) + (sum > 2) < 2", [T, F, F]),
        ("ok - (sum > 1)", [1, -1, 0]),
        ("-ok", [-1, 0, -1]),
        ("~bad", [T, F, T]),
        ("~bad & (sum > 1)", [F, F, T]),
        ("pass & ok", [T, F, T]),
        ("sum > 1 && q > 0 || !ok", [F, T, T]),
        ("sum > 1 and not (q > 0)", [F, T, F]),
        ("!(sum & 2)", [T, F, F]),
        ("sum && ok == true", [T, F, T]),
        ("TMath::Abs(q) * std::pow(sum, 2) + TMath::Max(q, 0)", [2, 4, 10]),
        ("atan2(0, q) == TMath::Pi()", [F, T, F]),
    ],
)
def test_conditions_follow_root_and_numpy_semantics(text, expected):
    assert evaluate_expression(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sum - 2", [-1, 0, 1]),
        ("-sum", [-1, -2, -3]),
        ("q * 100 * 100", [10_000, -10_000, 10_000]),
        ("sum / 2", [0.5, 1, 1.5]),
        ("event % 2**32", [1, 2, 3]),
        ("sum // bad", [None, 2, None]),
        ("hash == 9223372036854775809", [T, F, F]),
        ("1.0 * event * event > 8e31", [T] * 3),
    ],
)
def test_integers_neither_wrap_nor_round(text, expected):
    assert evaluate_expression(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trig & (sum > 0)", [T, None, F]),
        ("trig | (sum > 1)", [T, T, T]),
        ("trig || pt", [T, T, None]),
        ("nullable % 2", [1, None, 0]),
        ("nullable >= 0", [T, None, T]),
        ("nullable != 4", [T, None, F]),
        ("isnan(nullable)", [F, T, F]),
        ("isnan(when)", [F, F, T]),
        ("where(isnan(nullable), -1, nullable)", [2**53 + 1, -1, 4]),
    ],
)
def test_nulls_propagate_unless_the_result_is_independent_of_them(text, expected):
    assert evaluate_expression(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pt > 20 & q < 0", "each in brackets"),
        ("0 < sum & q < 5", "each in brackets"),
        ("pt > 20 & ok", "each in brackets"),
        ("ok | sum > 1", "each in brackets"),
        ("(pt > 20) & sum > 1", "each in brackets"),
        ("pt > 20 == q > 0", "each in brackets"),
        ("sum^2", r"write \*\* for a power"),
        ("pt & q", "pt is float32"),
        ("sum & ok", "two conditions or two integers"),
        ("(~sum & 1) != 0", "two conditions or two integers"),
        ("event * event", "overflows"),
        ("sum << 62", "overflows"),
        ("hash % 10", r"2\^63 or more"),
        ("zone > 1", "uses a string as a number"),
        ("when > 1", "uses a time as a number"),
        ("ok ? 1 : 2", "where"),
        ("pt # 2", "not valid"),
        ("sqr(pt)", "try sqrt"),
        ("mean(pt)", "not a function"),
        ("sum(pt)", "sum of one argument needs a list in each row"),
        ("sqrt(pt, q)", "takes 1 argument"),
        ("open('x')", "not a function"),
        ("(pt).real", r"'pt\.real' is not a column|not valid"),
        ("pt[:1]", r"'pt\[:1\]' is not a column"),
        ("(lambda: 1)()", "not valid"),
        ("+".join(["pt"] * 400), "more than 500"),
        ("(" * 500 + "pt" + ")" * 500, "not valid"),
    ],
)
def test_invalid_expressions_are_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        evaluate_expression(text)


@pytest.mark.parametrize("row_count", [0, 2])
def test_column_of_only_nulls_can_be_compared_with_text(row_count):
    nulls = np.full(row_count, None)
    assert Expression("zone != 'EB'").compute_values(lambda _: nulls, row_count).tolist() == [None] * row_count


def test_longest_expressions_are_evaluated():
    assert evaluate_expression("+".join(["sum"] * 250)) == [250, 500, 750]
    assert evaluate_expression("-" * 499 + "sum") == [-1, -2, -3]


def test_unparsing_quotes_names_and_replaces_only_columns():
    expression = Expression("!(TMath::Abs(el.eta) > `mass (GeV)`) && sum(sum) > `true` && zone == 'name0'")
    expected = "~(TMath::Abs(el.eta) > `mass (GeV)`) and sum((a + b)) > `true` and (zone == 'name0')"
    actual = format_node(expression.tree, {"sum": "(a + b)"})
    assert actual.replace("(", "").replace(")", "") == expected.replace("(", "").replace(")", "")
    assert Expression(actual).columns == ("el.eta", "mass (GeV)", "a", "b", "true", "zone")


@pytest.mark.parametrize("text", ["(sum & 2) != 0", "(((sum & 1) == 1) | ok) == ok", "!(q > 0) || -sum < -2"])
def test_unparsed_expression_has_the_same_values(text):
    expression = Expression(text)
    assert evaluate_expression(format_node(expression.tree)) == evaluate_expression(text)


def test_misspelled_name_is_not_parsed_as_an_expression():
    assert [parse_expression(text) for text in ("pt", "el.eta", "jet pt")] == [None] * 3
    assert parse_expression("a and `b c`").columns == ("a", "b c")


TERMS = st.recursive(
    st.sampled_from([("q", np.array([1.0, -1, 1])), ("sum", np.array([1.0, 2, 3])), ("0.25", np.full(3, 0.25))]),
    lambda terms: st.builds(
        lambda a, operator, b: (f"({a[0]} {operator[0]} {b[0]})", operator[1](a[1], b[1]).astype(float)),
        terms,
        st.sampled_from([("+", np.add), ("-", np.subtract), ("*", np.multiply), ("<", np.less)]),
        terms,
    ),
    max_leaves=8,
)


@given(TERMS)
def test_arithmetic_matches_numpy_in_floats(term):
    np.testing.assert_array_equal(evaluate_expression(term[0]), term[1])


@pytest.mark.parametrize(("text", "code"), [("w\u00a0* 2", "00A0"), ("w * \u22121", "2212")])
def test_error_names_an_invalid_unicode_character(text, code):
    with pytest.raises(ValueError, match=rf"it has an invalid .*character .*U\+{code}"):
        Expression(text)
