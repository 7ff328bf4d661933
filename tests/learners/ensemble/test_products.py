import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.kernels.products import N_CODES
from steelyard.learners.ensemble import products
from steelyard.learners.ensemble.columns import learn_column
from steelyard.learners.ensemble.factors import build_functions
from steelyard.model.graph import evaluate_logits
from tests.kernels.threads import compute_on_any_thread_count
from tests.learners.ensemble.tasks import compute_rms, encode_samples, make_mixed_table


def fit_products(encoded, fold):
    return products.fit_fold([build_functions(column) for column, _ in encoded.encoding.binned], encoded, fold)


@pytest.mark.parametrize(
    "truth",
    [
        lambda X: 1.5 * ((X[:, 0] > 0.3) & (X[:, 1] < 0.5) & (X[:, 2] > -0.5)),
        lambda X: 0.6 * X[:, 0] * X[:, 1],
        lambda X: np.where(np.isnan(X[:, 3]), X[:, 0], 0),
        lambda X: np.where(X[:, 4] == 2, np.tanh(2 * X[:, 1]), 0),
    ],
    ids=["a box", "a pair with no effect alone", "a slope where a value is missing", "a slope in one category"],
)
def test_an_interaction_is_recovered(rng, truth):
    X = rng.normal(size=(40_000, 5))
    X[rng.random(len(X)) < 0.3, 3], X[:, 4] = np.nan, rng.integers(0, 5, len(X))
    X, encoded, (fold, *_) = encode_samples(X, truth(X), rng)
    result = (
        evaluate_logits(products.deploy_models([fit_products(encoded, fold)], encoded.encoding), X) + encoded.offset
    )
    assert compute_rms((result - truth(X))[fold.held]) < 0.25 * truth(X).std()


@pytest.mark.parametrize("weight_std", [0, 1.5])
def test_few_terms_are_selected_under_the_null(rng, weight_std):
    _, encoded, folds = encode_samples(rng.normal(size=(20_000, 6)), 0, rng, rng.lognormal(0, weight_std, 20_000))
    assert len(fit_products(encoded, folds[0]).terms) <= 4


def test_the_deployed_curves_agree_with_the_tables_that_were_trained(rng):
    X = np.column_stack([rng.poisson(4, 20_000), rng.integers(0, 3, 20_000), rng.integers(0, 40, 20_000)]).astype(float)
    X[::7, 0] = np.nan
    logit = np.nan_to_num(X[:, 0] - 4) * (X[:, 1] - 1) / 3 + (X[:, 2] > 25) + np.isnan(X[:, 0])
    X, encoded, folds = encode_samples(X, logit, rng)
    models, rows = [fit_products(encoded, fold) for fold in folds[:2]], folds[0].held
    assert len(models[0].terms) > 3
    trained = np.mean([model.compute_logits(encoded, rows) for model in models], axis=0)
    np.testing.assert_allclose(
        evaluate_logits(products.deploy_models(models, encoded.encoding), X[rows]), trained, atol=1e-5
    )


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(0, 12))
def test_no_single_term_would_improve_a_selection(seed, n, n_in):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(30, n)) + rng.normal(size=(30, 1))
    information, linear, penalty = design.T @ design, 2 * rng.normal(size=30) @ design, rng.uniform(0, 8, n)

    def compute_objective(terms):
        terms = sorted(terms)
        return linear[terms] @ np.linalg.solve(information[np.ix_(terms, terms)], linear[terms]) - penalty[terms].sum()

    chosen, gain = products.select_terms(information, linear, penalty, min(n, n_in))
    assert gain == pytest.approx(compute_objective(chosen) - compute_objective(range(min(n, n_in))), abs=1e-8)
    assert all(compute_objective(set(chosen) ^ {term}) <= compute_objective(chosen) + 1e-8 for term in range(n))


@pytest.mark.parametrize(("n_values", "n_codes"), [(1, 0), (3, 0), (40, 0), (5_000, 0), (7, 7)])
def test_functions_have_the_layout_that_the_scan_assumes(rng, n_values, n_codes):
    values = np.where(rng.random(5_000) < 0.1, np.nan, rng.integers(0, n_values, 5_000))
    functions = build_functions(learn_column(0, values, n_codes))
    codes, edges = np.arange(N_CODES), np.arange(1, functions.step_count + 1)[:, None]
    steps = np.vstack([(codes >= edges) & (codes <= functions.step_count), codes < edges])
    np.testing.assert_array_equal(functions.tables[len(functions.tables) - len(steps) :], steps)
    assert functions.column.find_bins(values).max() < functions.bin_count
    assert set(np.concatenate([np.arange(*ends) for ends in functions.ranges])) == set(range(len(functions.tables)))


def test_model_is_bit_identical_for_any_thread_count(rng):
    _, encoded, folds = encode_samples(*make_mixed_table(rng, 30_000), rng)
    assert len(compute_on_any_thread_count(lambda: fit_products(encoded, folds[0]).terms)) > 5
