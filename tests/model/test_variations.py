"""All replicas from one pass of the core, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from steelyard.data.schema import Feature, Schema
from steelyard.model.nodes import Curve, Curves, Factor, Network, RatioSpec
from steelyard.model.predict import RatioModel, evaluate_replicas
from steelyard.model.variations import BasisVariation, BinnedVariation, Uncertainty

LINE = Curve(0, np.array([-9.0, 9.0]), np.array([-9.0, 9.0]), 0.0)


def make_model_with_uncertainty(rng, n_replicas):
    """Its logit is x / 2."""
    units, root, to_yield = (rng.normal(0, 0.1, shape).astype(np.float16) for shape in [(3, 11), (12, 5), 5])
    smooth = BasisVariation(
        ("joint",), Curves.from_curves([replace(LINE, column=1)]), LINE, units, root / 2, to_yield.astype(np.float32)
    )
    error, fraction = np.array([[0.1, 0.3, 1.0], [0.75, 0.25, 0.0]], np.float32)
    counting = BinnedVariation(
        ("joint",), (0,), (np.zeros(1),), np.int32([0, 1, 2]), error, fraction, np.int32([0, 0, 2])
    )
    return RatioModel(
        Schema((Feature("x"), Feature("y"))),
        {"joint": Network((np.array([[0.5], [0.0]]),), (np.zeros(1),))},
        {"joint": RatioSpec((Factor("joint"),), max_ratio=2.0)},
        uncertainty=Uncertainty(n_replicas, 7, (smooth, counting), {"joint": 0.1}),
    )


@pytest.mark.parametrize("n_replicas", [1, 7, 36])
def test_replicas_follow_the_formulas_of_the_model_format(isa, rng, n_replicas):
    model = make_model_with_uncertainty(rng, n_replicas)
    smooth, counting = model.uncertainty.variations
    normals = [np.random.RandomState([7, index]).standard_normal((n, n_replicas)) for index, n in enumerate([5, 3])]
    if n_replicas > 1:
        normals = [(t - t.mean(axis=1, keepdims=True)) / t.std(axis=1, ddof=1, keepdims=True) for t in normals]
    variance = np.log1p(counting.error[:2, None] ** 2)
    cells = np.exp(variance**0.5 * normals[1][:2] - variance / 2)
    cells /= counting.fraction[:2] @ cells
    for n_rows in (1, 15, 17, 65, 513, 1_500):
        rows = rng.normal(size=(n_rows, 2))
        (x, y), one = rows.T, np.ones(n_rows)
        d = np.column_stack([one, np.tanh(np.column_stack([one, y, x / 2]) @ smooth.units)]) @ smooth.root @ normals[0]
        ratios = np.minimum(np.exp(x / 2)[:, None] * (1 + d) * cells[(x >= 0).astype(int)], 2)
        actual = evaluate_replicas(model, "joint", rows, n_jobs=1)
        np.testing.assert_allclose(actual, ratios, rtol=2e-3)  # log(1 + d) is piecewise linear
        for n_jobs in (2, 7):
            assert np.array_equal(evaluate_replicas(model, "joint", rows, n_jobs=n_jobs), actual)


def test_inconsistent_arrays_are_rejected(rng):
    uncertainty = make_model_with_uncertainty(rng, 3).uncertainty
    smooth, counting = uncertainty.variations
    for record, changes in [
        (smooth, {"root": smooth.root[1:]}),
        (counting, {"cell": np.int32([0, 1, 3])}),
        (counting, {"fraction": counting.fraction[1:]}),
        (uncertainty, {"n_replicas": 10**9}),
        (uncertainty, {"yield_errors": {}}),
    ]:
        with pytest.raises(ValueError, match=r"variation|uncertainty"):
            replace(record, **changes)
