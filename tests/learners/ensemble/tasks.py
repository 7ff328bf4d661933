"""Small problems with a known logit, encoded as the default's learners read them."""

import numpy as np
from scipy.special import expit

from steelyard.data.schema import Feature
from steelyard.learners.ensemble.rows import select_training_rows
from steelyard.learners.protocol import ClassificationData


def make_classification_data(X, logit, rng, weight=None):
    y, fold = np.float32(rng.random(len(X)) < expit(logit)), np.uint8(np.arange(len(X)) % 4)
    features = tuple(map(Feature, range(X.shape[1])))
    return ClassificationData(
        np.asfortranarray(X), y, None if weight is None else weight / weight.mean(), fold, 4, features
    )


def encode_samples(X, logit, rng, weight=None):
    """The rows in their encoded order, their encoding, and the folds."""
    sampled_rows, encoded, folds = select_training_rows(make_classification_data(X, logit, rng, weight), 0, n_jobs=1)
    return X[sampled_rows], encoded, folds


def make_mixed_table(rng, n):
    """Return a driver, its response, columns with NaN and with a point mass, two of codes; and a logit of all."""
    z, noise, with_missing, with_point_mass = rng.normal(size=(4, n))
    with_missing[rng.random(n) < 0.2], with_point_mass[rng.random(n) < 0.2] = np.nan, -999
    first, second = rng.integers(0, 8, (2, n))
    X = np.column_stack(
        [z, np.sin(2 * z) + 0.3 * np.exp(0.5 * z) * noise, with_missing, with_point_mass, first, second]
    )
    box = (z > 0) & (with_missing < 0.5) & (with_point_mass > -0.5)
    return X, 0.5 * noise + 0.4 * z * np.nan_to_num(with_missing) + 2 * box + 0.7 * np.isnan(with_missing) - (
        first + second
    ) % 2


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))
