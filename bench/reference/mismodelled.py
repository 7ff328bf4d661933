"""Samples with a known fault, for the report to find."""

import numpy as np
from scipy.special import expit

REGION_FRACTION = 0.005
REGION_SHAPES = ("tail", "interior", "corner", "box", "strip")
MISMODELLINGS = ("selected", "shifted", "smeared", "stuck", "propagated")


def make_correlated_sampler(rng, n_variables):
    """Return a sampler of a Markov chain of Gaussian variables, with adjacent correlations of 0.5 to 0.9."""
    correlations = rng.uniform(0.5, 0.9, n_variables)

    def sample_rows(n_rows, offsets=None):
        """`offsets` are added to the variables as they are made, so that the later ones inherit them."""
        rows = rng.normal(size=(n_variables, n_rows))
        for c in range(n_variables):
            if c:
                rows[c] = correlations[c] * rows[c - 1] + np.sqrt(1 - correlations[c] ** 2) * rows[c]
            rows[c] += 0 if offsets is None else offsets[c]
        return rows.T

    return sample_rows


def make_wrong_region(rng, shape, factor, n_rows=100_000, n_variables=12):
    """Return a source, a target, a ratio that is wrong by `factor` in 0.5% of the target, and the region's columns.

    The samples also differ by a broad shift, which the ratio corrects.
    """
    sample_rows, slope = make_correlated_sampler(rng, n_variables), 0.3
    source, pool = sample_rows(n_rows), sample_rows(4 * n_rows)
    pool = pool[rng.random(len(pool)) < expit(slope * pool[:, 0]) * 1.5]
    columns = rng.choice(n_variables, 1 if shape in ("tail", "interior") else 2, replace=False)
    inside, fraction = np.ones(len(pool), bool), 1.0
    widths = {"corner": [0.07], "box": [0.07], "strip": [0.3]}.get(shape, [])
    for column, width in zip(columns, [*widths, REGION_FRACTION], strict=True):
        within = width / fraction
        start = 1 - within if shape in ("tail", "corner") else rng.uniform(0, 1 - within)
        low, high = np.quantile(pool[inside, column], [start, min(start + within, 1)])
        inside &= (pool[:, column] >= low) & (pool[:, column] <= high)
        fraction = width
    is_accepted = rng.random(len(pool)) * max(factor, 1) < np.where(inside, factor, 1)
    return source, pool[is_accepted][:n_rows], np.minimum(expit(slope * source[:, 0]) * 1.5, 1), set(columns.tolist())


def make_faulty_samples(rng, fault, n_rows=20_000, n_variables=20):
    """Return a source, a target in which one to three variables have the given `fault`, and those variables."""
    sample_rows = make_correlated_sampler(rng, n_variables)
    faulty_columns = rng.choice(n_variables, rng.integers(1, 4), replace=False)
    sizes = rng.uniform(0.2, 0.5, len(faulty_columns)) * rng.choice([-1, 1], len(faulty_columns))
    offsets = np.zeros(n_variables)
    offsets[faulty_columns] = sizes
    target = sample_rows(3 * n_rows, offsets if fault == "propagated" else None)
    if fault == "selected":  # an efficiency that depends on the faulty columns, which shifts all correlated variables
        target = target[rng.random(len(target)) < expit(2 * target @ offsets)]
    elif fault == "shifted":
        target += offsets
    elif fault == "smeared":
        target[:, faulty_columns] += rng.normal(size=(len(target), len(faulty_columns))) * (0.3 + np.abs(sizes))
    elif fault == "stuck":  # a channel that sometimes reads zero
        target[:, faulty_columns] *= rng.random((len(target), len(faulty_columns))) > np.abs(sizes) / 10
    source, target = sample_rows(n_rows), target[:n_rows]
    for rows in (source, target):
        rows[:, ::3] = np.expm1(rows[:, ::3])  # some are skewed
    return source, target, set(faulty_columns.tolist())
