import numpy as np
import pytest

import steelyard as sy
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.ensemble import cross_fit_ensemble
from steelyard.learners.ensemble.rows import select_training_rows
from steelyard.model.graph import evaluate_logits
from tests.learners.ensemble.tasks import compute_rms, make_classification_data, make_mixed_table

LARGE_SAMPLE_OVERRIDES = {
    "complete folds": {},
    "subsampled folds": {"MAX_FOLD_ROWS": 1_200, "EARLY_ROWS": 300, "HESSIAN_ROWS": 600},
    "subsampled rows": {"MAX_ROWS": 1_800, "ENCODING_ROWS": 1_200, "BLEND_ROWS": 1_500},
}


@pytest.fixture(params=LARGE_SAMPLE_OVERRIDES)
def size(request, monkeypatch):
    """Lower the size thresholds, so that a small sample takes each code path of a large one."""
    for name, value in LARGE_SAMPLE_OVERRIDES[request.param].items():
        monkeypatch.setattr(hyperparameters, name, value)
    return request.param


@pytest.mark.parametrize(
    "effort", [hyperparameters.DEFAULT_EFFORT, hyperparameters.FAST_EFFORT], ids=["default", "fast"]
)
def test_any_number_of_jobs_gives_the_same_bits_and_a_model_as_good_as_its_folds(rng, size, effort):
    task, (fresh, truth) = (
        make_classification_data(*(known := make_mixed_table(rng, 2_400)), rng),
        make_mixed_table(rng, 2_400),
    )
    first, *others = (cross_fit_ensemble(task, effort=effort, seed=0, n_jobs=n_jobs) for n_jobs in (1, 2, 7))
    deployed = evaluate_logits(first.part, fresh)
    for other in others:
        np.testing.assert_array_equal(other.held_out, first.held_out)
        np.testing.assert_array_equal(evaluate_logits(other.part, fresh), deployed)
    held_out_error = compute_rms(first.held_out + task.base_logit - known[1])
    assert first.converged
    assert held_out_error < 0.8 * truth.std()
    assert compute_rms(deployed + task.base_logit - truth) < 1.1 * held_out_error


def test_a_fold_trains_on_the_rows_outside_it(rng, size):
    task = make_classification_data(rng.normal(size=(2_400, 2)), 0, rng)
    sampled_rows, _, folds = select_training_rows(task, 0, n_jobs=1)
    assert [fold.number for fold in folds] == [0, 1, 2, 3]
    assert (
        len(set(sampled_rows))
        == len(sampled_rows)
        == pytest.approx(1_800 if size == "subsampled rows" else 2_400, rel=0.05)
    )
    for fold in folds:
        is_held = task.fold[sampled_rows] == fold.number
        assert sorted(fold.held) == np.flatnonzero(is_held).tolist()
        assert sorted(fold.rows) == np.flatnonzero(~is_held).tolist()
        assert len(set(fold.take_rows(500)) & set(fold.rows)) == 500
    assert len(set(np.concatenate([fold.take_rows(400) for fold in folds]))) > 3 * 400


def test_downsampling_the_majority_class_preserves_the_ratio(rng):
    X = rng.normal(size=(100_000, 1))
    task = make_classification_data(X, X[:, 0] - 5, rng)
    assert len(select_training_rows(task, 0, n_jobs=1)[0]) < len(X) / 2
    fit = cross_fit_ensemble(task, effort=hyperparameters.FAST_EFFORT, seed=0, n_jobs=1)
    assert compute_rms(fit.held_out - (X[:, 0] - 0.5)) < 0.2


@pytest.mark.parametrize(("effort", "learners"), [("default", ["network", "products", "trees"]), ("fast", ["trees"])])
def test_cells_residuals_missing_values_and_trees_are_saved_and_exported(rng, monkeypatch, tmp_path, effort, learners):
    monkeypatch.setattr(hyperparameters, "TRIAL_WEIGHT", 0.0)
    monkeypatch.setattr(hyperparameters, "MIN_SIGMAS", (0.0, 0.0))
    X, logit = make_mixed_table(rng, 8_000)
    ridge = 2 * np.sin(np.nansum(X[:, :3], axis=1) + X[:, 3].clip(-3))  # only the network learns it well
    task, fresh = make_classification_data(X, logit + ridge, rng), make_mixed_table(rng, 1_000)[0]
    fresh[::50, 0], fresh[1::50, 4] = 1e6, 99
    fitted = sy.Reweighter(classifier=sy.RatioClassifier(effort)).fit(task.X[task.y == 0], task.X[task.y == 1])
    members = fitted.fit_summary_.stages["joint"].members
    for learner in learners:
        assert members[learner] > 0

    fitted.save(tmp_path / "model.steelyard")
    np.testing.assert_array_equal(sy.load(tmp_path / "model.steelyard").ratio(fresh), fitted.ratio(fresh))
    onnxruntime = pytest.importorskip("onnxruntime")
    fitted.to_onnx(tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"features": fresh})[0]
    np.testing.assert_allclose(exported.ravel(), fitted.ratio(fresh), rtol=1e-4)


def test_categorical_features_alone_give_weights_near_one_without_a_shift(rng):
    source, target = ({"code": rng.choice([f"c{index}" for index in range(100)], 2000)} for _ in range(2))
    weights = sy.Reweighter(classifier=sy.RatioClassifier("fast")).fit(source, target).source_weights()
    np.testing.assert_allclose(weights, 1, atol=0.3)
