"""Models on which every export format is tested, with boundary values as inputs."""

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.data.precision import Rounding
from steelyard.data.schema import Feature, Schema
from steelyard.data.table import Table, open_table
from steelyard.model.nodes import ComputedInput, Curve, Factor, Grid, Mapped, RatioSpec, Scaled, Sum
from steelyard.model.predict import RatioModel
from tests.model.reference import (
    random_forest,
    random_network,
    random_oblivious_forest,
    random_polynomial,
    random_rows,
    two_stage_model,
)

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
SPECIAL_STRINGS = ('"); abort(); //', "*/ #error \\", "??/\n%s{{x}}", "Zürich", "barrel")
OLD_PYTHON = os.environ.get("OLD_RUNTIMES_PYTHON")
needs_old_runtimes = pytest.mark.skipif(not OLD_PYTHON, reason="needs the oldest runtimes: make test-runtimes")


@dataclass
class ExportCase:
    model: RatioModel
    kind: str
    rows: dict
    """A column per feature of the kind. Times are in seconds, and a missing string is None."""

    @property
    def features(self):
        return self.model.get_features(self.kind)

    def __len__(self):
        return len(self.rows[self.features[0].name])

    def iterate_arguments(self):
        """Return each row as the arguments of a call."""
        return zip(*(["" if x is None else x for x in self.rows[f.name].tolist()] for f in self.features), strict=True)

    @cached_property
    def expected(self):
        """The model's ratio for each row, or NaN where it raises an error."""
        features = (replace(f, dtype="float") if f.is_time else f for f in self.model.schema.features)
        model = replace(self.model, schema=Schema(tuple(features)))
        columns = model.schema.read_columns(Table(self.rows, "rows"), len(self.features))
        unknown = model.schema.find_unknown_rows(columns, len(self.features))
        ratios = model.predict(self.rows, output="ratio", kind=self.kind, unknown="one")
        return ratios if unknown is None else np.where(unknown, np.nan, ratios)


def make_one_stage_model(part, features=None):
    schema = Schema(features or tuple(map(Feature, range(3))))
    return RatioModel(schema, {"joint": part}, {"joint": RatioSpec((Factor("joint"),))})


def _make_shuffled_rows(rng, features, *columns):
    size = 2 * max(map(len, columns)) + 50
    pairs = zip(features, columns, strict=True)
    return {f.name: rng.permutation(np.resize(np.array(x, object if f.is_text else float), size)) for f, x in pairs}


def _add_adjacent_floats(values):
    return np.r_[values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]


def _make_two_stage_case(kind):
    rng = np.random.default_rng(0)
    model, rows = two_stage_model(rng), 2 * random_rows(rng, 100)
    rows[::7, 0] = -999
    return ExportCase(
        model, kind, {feature.name: x for feature, x in zip(model.get_features(kind), rows.T, strict=False)}
    )


def _make_threshold_case():
    """Build trees with categorical splits, on scaled and unscaled inputs, with rows at every threshold."""
    rng = np.random.default_rng(1)
    forest = random_forest(
        rng, [30, 1, 9], 2, n_flipped=5, thresholds=np.r_[rng.normal(size=20), 0, np.inf, [3e30, -1e17] * 3]
    )
    scaled = Mapped((Scaled(1, 0.5, 3.0),), random_forest(rng, [6], 1))
    features = (Feature("a"), Feature("b"))
    values = np.r_[_add_adjacent_floats(np.unique(np.r_[forest.threshold, forest.flip_at])), np.nan, -np.inf]
    values = values[np.abs(values) != np.finfo(float).max]
    return ExportCase(
        make_one_stage_model(Sum((forest, scaled), (1.0, 2.0)), features),
        "joint",
        _make_shuffled_rows(rng, features, values, values),
    )


def _make_oblivious_case(form):
    """Build oblivious trees of every depth, with rows at every threshold. correctionlib gives them the form `form`."""
    rng = np.random.default_rng(5)
    features = (Feature("a"), Feature("b", has_missing=False), Feature("c", ("u", "v", "w"), dtype="text"))
    threshold_count = 5 if form == "table" else 255
    forests = [random_oblivious_forest(rng, 10, depth, 3, threshold_count) for depth in range(1, 7)]
    forests[0].leaves[:2] = [[-128, 127], [0, 0]]
    # One forest has a stump for each threshold that a column may have.
    thresholds = np.r_[rng.normal(size=threshold_count - 1), np.inf]
    forests.append(replace(random_oblivious_forest(rng, threshold_count, 1, 1), threshold=thresholds[:, None]))
    if form == "network":
        residual, rank = (
            random_polynomial(rng, 4, 2, (3, 4), 0),
            Grid((2,), (np.array([0.5, 1.5]),), rng.normal(size=4)),
        )
        inputs = (ComputedInput(residual), Scaled(0), ComputedInput(rank))
        forest = random_oblivious_forest(rng, 30, 6)
        is_rank = forest.column == 2
        forest.threshold[is_rank] = rng.choice(_add_adjacent_floats(rank.values), np.count_nonzero(is_rank))
        forests.append(Mapped(inputs, forest))
    values = np.unique(np.concatenate([forest.threshold.ravel() for forest in forests[:7]]))
    values = np.r_[_add_adjacent_floats(values[:-1]), np.inf, -np.inf, [np.nan] * 20]
    rows = _make_shuffled_rows(rng, features, values, values, ["u", "v", "w", None])
    return ExportCase(make_one_stage_model(Sum(tuple(forests), (1e-3,) * len(forests)), features), "joint", rows)


def _make_input_encoding_case(form):
    """Build a model with every input encoding, which correctionlib represents in the form `form`."""
    rng = np.random.default_rng(2)
    features = (
        Feature("wp */\n", None, (-999.9, 999999999.0), 0.0, 1.0, rounding=Rounding(1, 2.0**24), has_infinite=False),
        Feature('"text"\\', tuple(sorted(SPECIAL_STRINGS)), pooled=True, dtype="text"),
        Feature("run", ("0", "0.1", "20000001", "7"), (-1.0,), dtype="coded"),
        Feature("side", ("", "left"), has_missing=False, dtype="category"),
        Feature(4, has_missing=False),
    )
    edges = np.sort(rng.normal(size=20))
    cuts = (np.array([0.1, 0.7, 2e7 + 1]), np.arange(5) + 0.5, np.arange(3) + 0.5, np.array([0.5]), edges)

    def make_grid(*columns):
        axes = tuple(cuts[column] for column in columns)
        return Grid(columns, axes, rng.normal(0, 0.3, [len(axis) + 2 for axis in axes]))

    parts = [make_grid(0, 1), make_grid(2), make_grid(3, 4)]
    if form != "table":
        parts.append(Mapped((Curve(0, np.array([0.0, 1]), np.array([0.0, 1]), 2.0),), random_network(rng, [1])))
    if form == "network":
        parts.append(Mapped((Curve(4, edges, edges, 0.0),) * 3, random_polynomial(rng, 6, 2)))
    tenths = np.r_[np.arange(10) / 10, -999.9]
    rows = _make_shuffled_rows(
        rng,
        features,
        [*tenths, *tenths.astype("f4"), *(np.arange(10) * 0.1), 2e7, 2e7 + 1, 999999999, 1e-50, np.nan, np.inf],
        [*SPECIAL_STRINGS * 3, "new", None, "BARREL", " barrel"],
        [*[0, 0.1, np.float32(0.1), 7, 20000001] * 4, -1, np.nan, 8, 20000002],
        ["", "left"] * 10 + ["right"],
        [*_add_adjacent_floats(edges), np.inf, -np.inf, np.nan],
    )
    return ExportCase(make_one_stage_model(Sum(tuple(parts), (1.0,) * len(parts)), features), "joint", rows)


def _make_network_case(activation, dtype):
    rng = np.random.default_rng(3)
    features = tuple(Feature(name, low=-3.0, high=3.0, has_missing=False, has_infinite=False) for name in "abc")
    model = make_one_stage_model(random_network(rng, [3, 9, 5], activation, dtype), features)
    return ExportCase(model, "joint", dict(zip("abc", 3 * random_rows(rng, 40, missing_fraction=0.02).T, strict=True)))


def _load_released_case(file_format, name, kind):
    directory = RELEASED_DIRECTORY / f"format-{file_format}"
    model, table = sy.load(directory / f"{name}.steelyard").model_, pq.read_table(directory / "rows.parquet")[:150]

    def read_column(feature):
        if feature.is_time:
            return feature.read_column(open_table(table, "rows"))
        return np.array(table[feature.name].to_pylist(), object if feature.is_text else float)

    return ExportCase(model, kind, {feature.name: read_column(feature) for feature in model.get_features(kind)})


def _fit_case(classifier):
    """Fit a model with replicas."""
    rng = np.random.default_rng(4)
    source, target = ({"x": rng.normal(shift, 1, 1_000), "y": rng.normal(0, 1, 1_000)} for shift in (0, 0.3))
    model = sy.Reweighter(classifier=classifier, n_replicas=5).fit(source, target).model_
    return ExportCase(model, "joint", {name: 1.1 * x[:50] for name, x in source.items()})


@cache
def get_varied_case(classifier_name):
    """Fit a model with replicas, and with variations of the weights and of the rows."""
    rng = np.random.default_rng(6)
    source, target, other = (
        {"x": rng.normal(shift, 1, 1_000), "y": rng.normal(0, 1, 1_000)} for shift in (0, 0.3, 0.6)
    )
    variations = {
        "top_up": sy.Variation(target_weight="1.2 + 0.1 * (x > 0)"),
        "generator": sy.Variation(target=other),
        "top_down": sy.Variation(target_weight="0.8 - 0.1 * (x > 0)"),
        "scale": sy.Variation(source_weight="1 + 0.2 * (y > 0)"),
    }
    classifier = {"bins": sy.HistogramClassifier(bins=4), "line": LogisticRegression()}[classifier_name]
    model = sy.Reweighter(classifier=classifier, n_replicas=3).fit(source, target, variations=variations).model_
    return ExportCase(model, "joint", {name: 1.1 * x[:50] for name, x in source.items()})


def compute_variation_weights(case, normalize):
    """Return the weights of a unit prior, with shape (rows, variations)."""
    options = {"kind": case.kind, "normalize": normalize}
    return np.column_stack([case.model.predict(case.rows, 1.0, variation=v, **options) for v in case.model.variations])


_CASE_FACTORIES = {
    **{kind: (_make_two_stage_case, kind) for kind in ("joint", "marginal", "custom")},
    "thresholds": (_make_threshold_case,),
    **{f"encoding_{form}": (_make_input_encoding_case, form) for form in ("table", "formula", "network")},
    **{f"oblivious_{form}": (_make_oblivious_case, form) for form in ("table", "formula", "network")},
    **{f"{name}_network": (_make_network_case, name, np.float64) for name in ("relu", "tanh", "logistic")},
    "smooth_network": (_make_network_case, "smooth", np.float32),
    "released_binned": (_load_released_case, 1, "binned", "joint"),
    "released_card": (_load_released_case, 1, "card", "conditional"),
    "released_default": (_load_released_case, 1, "default", "joint"),
    "released_external": (_load_released_case, 1, "own-classifiers", "joint"),
    "stored_default": (_load_released_case, 2, "default", "joint"),
    "stored_columns": (_load_released_case, 2, "every-column", "joint"),
    "stored_margins": (_load_released_case, 2, "margins", "joint"),
    "stored_totals": (_load_released_case, 2, "totals", "joint"),
    "fitted_bins": (_fit_case, sy.HistogramClassifier(bins=4)),
    "fitted_line": (_fit_case, LogisticRegression()),
}
CASE_NAMES = list(_CASE_FACTORIES)


@cache
def get_case(name):
    factory, *arguments = _CASE_FACTORIES[name]
    return factory(*arguments)
