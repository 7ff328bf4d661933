"""Samples on which exact balance does harm, each with the true ratio of its source rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm

SIGNAL_SHIFT = np.array([0.3, -0.2, 0.15, 0.0])
SIGNAL_SCALE = np.array([1.0, 1.0, 0.9, 1.0])


@dataclass(frozen=True)
class KnownRatio:
    source: pd.DataFrame
    target: pd.DataFrame
    true_ratio: np.ndarray
    target_weight: np.ndarray | None = None

    def compute_error(self, weights):
        """Return the total variation distance between `weights` and the true ones, over the source's rows."""
        return np.abs(weights / weights.sum() - self.true_ratio / self.true_ratio.sum()).sum() / 2


def make_frame(values):
    return pd.DataFrame(values).add_prefix("x")


def make_sweighted(seed, signal_fraction, row_count=20_000):
    """Simulated signal against data whose background is subtracted by sWeights from a peak on a flat mass spectrum."""
    rng = np.random.default_rng([seed, 1])
    source = rng.normal(size=(row_count, 4))
    is_signal = rng.random(row_count) < signal_fraction
    signal, background = rng.normal(SIGNAL_SHIFT, SIGNAL_SCALE, (row_count, 4)), rng.normal(-0.5, 1.3, (row_count, 4))
    mass = np.where(is_signal, rng.normal(0, 1, row_count), rng.uniform(-5, 5, row_count))
    densities = np.column_stack([norm.pdf(mass), np.full(row_count, 0.1)])
    scaled = densities / (densities @ [is_signal.sum(), (~is_signal).sum()])[:, None]
    sweights = scaled @ np.linalg.inv(scaled.T @ scaled)[0]
    log_ratio = (norm.logpdf(source, SIGNAL_SHIFT, SIGNAL_SCALE) - norm.logpdf(source)).sum(axis=1)
    target = np.where(is_signal[:, None], signal, background)
    return KnownRatio(make_frame(source), make_frame(target), np.exp(log_ratio), sweights)


def make_outliers(seed, row_count=20_000):
    """Two shifted columns and a uniform one, in which three target values are 999."""
    rng = np.random.default_rng([seed, 2])
    source, target = (np.c_[rng.normal(shift, 1, (row_count, 2)), rng.uniform(-1, 1, row_count)] for shift in (0, 0.2))
    target[:3, 2] = 999
    return KnownRatio(make_frame(source), make_frame(target), np.exp(0.2 * source[:, :2].sum(axis=1)))


def make_wide(seed, shift, row_count=1_000):
    """384 normal columns, of which the first four are shifted."""
    rng = np.random.default_rng([seed, 3])
    source, target = rng.normal(size=(2, row_count, 384))
    target[:, :4] += shift
    return KnownRatio(make_frame(source), make_frame(target), np.exp(shift * source[:, :4].sum(axis=1)))


def make_poor_overlap(seed):
    """185 target rows, far out in a source of 2,500."""
    rng = np.random.default_rng([seed, 4])
    mean = np.array([1.5, -1, 0.7, 0, 0])
    source, target = rng.normal(0, 1, (2_500, 5)), rng.normal(mean, 0.8, (185, 5))
    log_ratio = (norm.logpdf(source, mean, 0.8) - norm.logpdf(source)).sum(axis=1)
    return KnownRatio(make_frame(source), make_frame(target), np.exp(log_ratio))
