import numpy as np
import pytest
from scipy.special import expit

from steelyard.learners.ensemble.categorical_encoding import choose_cells
from steelyard.learners.ensemble.columns import learn_column
from steelyard.model.graph import evaluate_logits
from tests.learners.ensemble.tasks import encode_samples, make_mixed_table

N = 20_000


def choose_cell_tables(X, logit, rng):
    y = rng.random(N) < expit(logit)
    columns = [learn_column(index, values) for index, values in enumerate(X)]
    return {tuple(sorted(cells.columns)) for cells in choose_cells(columns, X, y.mean() - y)}


def test_a_pair_gets_cells_only_for_an_effect_that_neither_column_has_alone(rng):
    codes = rng.integers(0, 12, (3, N))
    X, alone = list(codes.astype(float)), rng.normal(0, 0.4, 12)[codes].sum(axis=0)
    assert choose_cell_tables(X, alone, rng) == {(0,), (1,), (2,)}
    assert choose_cell_tables(X, alone + rng.normal(0, 0.4, (12, 12))[codes[0], codes[2]], rng) == {
        (0,),
        (1,),
        (2,),
        (0, 2),
    }


def test_integer_codes_get_cells_and_a_smooth_trend_does_not(rng):
    codes = rng.integers(0, 300, (3, N))
    logit = rng.normal(0, 0.5, 300)[codes[0]] + codes[1] / 150 - 1
    assert choose_cell_tables(list(codes.astype(float)), logit, rng) == {(0,)}


def test_a_sentinel_is_a_point_mass_and_leaves_the_normal_scores_alone(rng):
    normal = rng.normal(size=N)
    column = learn_column(0, np.where(rng.random(N) < 0.3, -999, np.exp(normal)))
    assert column.distinct[column.masses].tolist() == [-999]
    assert np.interp(np.exp([-2, 0, 1]), column.score.knots, column.score.values) == pytest.approx([-2, 0, 1], abs=0.06)


def test_residual_removes_conditional_mean_and_scale(rng):
    z, idle, noise = rng.normal(size=(3, N))
    X = np.column_stack([z, idle, np.sin(2 * z) + 0.3 * np.exp(0.5 * z) * noise])
    encoding = encode_samples(X, 0, rng)[1].encoding
    correlations = [np.corrcoef(evaluate_logits(part, X), noise)[0, 1] for part in encoding.residual_nodes]
    assert max(correlations) > 0.93 > 0.5 > np.corrcoef(X[:, 2], noise)[0, 1]


def test_independent_columns_have_no_residual(rng):
    assert len(encode_samples(rng.exponential(size=(3_000, 8)), 0, rng)[1].encoding.residuals) == 0


def test_deployed_residuals_are_those_that_were_trained_on(rng):
    X, encoded, _ = encode_samples(*make_mixed_table(rng, 4_000), rng)
    encoding = encoded.encoding
    deployed = np.transpose([evaluate_logits(part, X) for part in encoding.residual_nodes])
    assert deployed.size
    np.testing.assert_allclose(deployed, encoded.dense[:, 1 + len(encoding.curves) : encoding.n_dense], 0.01, 1e-4)


def test_main_inputs_of_correlated_columns_are_whitened(rng):
    encoded = encode_samples(rng.normal(size=(5_000, 4)) + rng.normal(size=(5_000, 1)), 0, rng)[1]
    inputs = encoded.dense[:, : 1 + encoded.encoding.n_main]
    np.testing.assert_allclose(inputs.T @ inputs / len(inputs), np.eye(5), atol=0.03)


def test_each_frequent_value_has_its_own_bin(rng):
    frequent = np.linspace(-2, 2, 40)
    values = np.r_[rng.normal(size=10_000), frequent.repeat(250)]
    column = learn_column(0, values)
    assert len(column.fractions) <= 256
    np.testing.assert_array_equal(np.bincount(column.find_bins(values))[column.find_bins(frequent)], 250)
