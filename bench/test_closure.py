"""The closure report, against scripts of NumPy, SciPy, boost-histogram and scikit-learn that do the same."""

import io
from concurrent.futures import ThreadPoolExecutor

import boost_histogram as bh
import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import steelyard as sy
from bench.reference.problems import PROBLEMS, Gaussian
from bench.results import SMALL
from steelyard._support.runtime import get_thread_count
from steelyard.data.sample import read_sample
from steelyard.diagnostics.checks.pair import make_pair
from steelyard.diagnostics.checks.variables import choose_edges, compare_variables


def compute_cdf_differences(x, y, source_fractions, target_fraction):
    """Return the spacings of the pooled sorted values, and the CDF difference on each for every weight vector."""
    pooled = np.concatenate([x, y])
    order = np.argsort(pooled)
    steps = np.diff(pooled[order].astype(float, copy=False))
    return steps, [np.cumsum(np.concatenate([fraction, -target_fraction])[order[:-1]]) for fraction in source_fractions]


def compute_statistics(source, target, prior, ratio, target_weight):
    samples = read_sample(source, prior, "source"), read_sample(target, target_weight, "target")
    names = samples[0].table.names
    pair = make_pair(*samples, names, None, {"after": ratio})
    result = compare_variables(pair, dict.fromkeys(names, "x"), choose_edges(pair, 40), 1.0, "both", None)
    return [feature for feature, _ in result]


def compute_baseline_statistics(source, target, prior, ratio, target_weight, edges):
    """One sort per column serves both weight vectors. Columns run on as many threads as steelyard has."""
    fractions, target_fraction = [w / w.sum() for w in (prior, prior * ratio)], target_weight / target_weight.sum()

    both = source.T, target.T

    def summarize_column(x, fraction, axis):
        histogram = bh.Histogram(axis, storage=bh.storage.Weight()).fill(x, weight=fraction)
        mean = fraction @ x
        return histogram.values(flow=True), histogram.variances(flow=True), mean, fraction @ np.square(x - mean)

    def compare_column(c):
        x, y = (np.ascontiguousarray(columns[c], float) for columns in both)
        e = edges[c]
        is_even = np.allclose(np.diff(e), e[1] - e[0])
        axis = bh.axis.Regular(len(e) - 1, e[0], e[-1], transform=None if is_even else bh.axis.transform.log)
        t, t_squares, t_mean, t_variance = summarize_column(y, target_fraction, axis)
        steps, differences = compute_cdf_differences(x, y, fractions, target_fraction)
        described, results = [summarize_column(x, fraction, axis) for fraction in fractions], []
        for difference, (s, squares, mean, variance) in zip(differences, described, strict=True):
            size, filled = np.abs(difference, out=difference), squares + t_squares > 0
            chi2 = np.sum((s - t)[filled] ** 2 / (squares + t_squares)[filled])
            ks = size.max(where=steps > 0, initial=0)
            p_values = (
                stats.chi2.sf(chi2, filled.sum() - 1),
                stats.kstwobign.sf(ks / np.sqrt(squares.sum() + t_squares.sum())),
            )
            pooled_std = np.sqrt((described[0][3] + t_variance) / 2)
            results.append((ks, size @ steps, (mean - t_mean) / pooled_std, variance / t_variance, chi2, *p_values))
        return results

    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(compare_column, range(len(edges))))


def test_statistics_per_variable(compare_timings, scale_rows):
    n, rng, problem = scale_rows(1_000_000), np.random.default_rng(0), PROBLEMS["detector"]
    source, target = (np.ascontiguousarray(problem.sample(label, n, rng)) for label in (0, 1))
    arguments = source, target, rng.uniform(0.5, 1.5, n), np.exp(problem.log_ratio(source)), rng.uniform(0.5, 1.5, n)
    edges = [feature.histograms["target"].edges for feature in compute_statistics(*arguments)]
    calls = {
        "steelyard": lambda: compute_statistics(*arguments),
        "script": lambda: compute_baseline_statistics(*arguments, edges),
    }
    actual, expected = compare_timings("The report's statistics of 12 variables", n, calls, min_speedup=3, rounds=1)
    for feature, results in zip(actual, expected, strict=True):
        for c, result in zip((feature.before, feature.after), results, strict=True):
            np.testing.assert_allclose(
                [c.ks, c.wasserstein, c.mean_difference, c.variance_ratio], result[:4], 1e-6, 1e-9
            )
            if n >= 1_000_000:  # with fewer rows, merging sparse bins changes the chi-square
                assert c.chi2 == pytest.approx(result[4], rel=0.2)


def run_baseline_closure(source, target, ratio):
    """Compute statistics, correlations and a classifier of steelyard's size, but no overlap, scan or verdict.

    On few rows, most of its time is scikit-learn's binning of weighted rows.
    """
    n, ones = len(ratio), np.ones(len(ratio))
    subsample = source[:100_000], target[:100_000]
    edges = np.linspace(*np.quantile(subsample[1][:10_000], [0.001, 0.999], axis=0), 41).T
    ks = [after[0] for _, after in compute_baseline_statistics(source, target, ones, ratio, ones, edges)]
    rows, labels = np.vstack(subsample), np.repeat([0, 1], len(subsample[0]))
    train = np.arange(len(rows)) % len(subsample[0]) < min(n // 2, 30_000)
    trees = HistGradientBoostingClassifier(
        learning_rate=0.25,
        max_iter=12 if n <= 2_000 else 30,
        max_leaf_nodes=6 if n <= 2_000 else 20,
        early_stopping=False,
    )
    in_target = np.corrcoef(subsample[1].T)
    for weight in (ones[:100_000], ratio[:100_000]):
        covariance = np.cov(subsample[0].T, aweights=weight)
        change = in_target - covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
        both = np.r_[weight / weight.mean(), ones[:100_000]]
        trees.fit(rows[train], labels[train], None if np.ptp(weight) == 0 else both[train])
        auc = roc_auc_score(labels[~train], trees.decision_function(rows[~train]), sample_weight=both[~train])
    return ks, auc, np.abs(change).max(), edges


@pytest.mark.parametrize("n", [SMALL, 5_000_000])
def test_closure(compare_timings, scale_rows, n):
    n, rng, problem = scale_rows(n), np.random.default_rng(0), Gaussian(1, 1, 1, strength=1.5, seed=11)
    source, target = problem.sample(0, n, rng), problem.sample(1, n, rng)
    ratio = np.exp(problem.log_ratio(source))
    calls = {
        "steelyard": lambda: sy.closure(source, target, ratio=ratio),
        "script": lambda: run_baseline_closure(source, target, ratio),
    }
    actual, (ks, auc, *_) = compare_timings("`closure`: 2 columns", n, calls, rounds=1, small_rounds=3)
    assert [feature.after.ks for feature in actual.features.values()] == pytest.approx(ks, abs=1e-6)
    assert [actual.auc.value, auc] == pytest.approx([0.5, 0.5], abs=0.01 + 2 / n**0.5)


def render_baseline_page(source, target, ratio):
    """Plot an overlay with a ratio panel for each variable, but none of the three summary plots."""
    result, images = run_baseline_closure(source, target, ratio), []
    for x, y, edges in zip(source.T, target.T, result[3], strict=True):
        canvas = Figure((4.6, 3.9))
        upper, lower = canvas.subplots(2, sharex=True, height_ratios=(5, 2))
        counts, centers = np.histogram(y, edges)[0].clip(1), edges[:-1] + np.diff(edges) / 2
        upper.errorbar(centers, counts, counts**0.5, fmt="k.", label="target")
        for label, weight in (("before", np.ones(len(x))), ("after", ratio / ratio.mean())):
            values, squares = (np.histogram(x, edges, weights=w)[0] for w in (weight, weight**2))
            upper.stairs(values, edges, label=label)
            lower.errorbar(centers, values / counts, squares**0.5 / counts, fmt=".")
        upper.legend(loc="upper center")
        with rc_context({"svg.fonttype": "none"}):
            canvas.savefig(image := io.StringIO(), format="svg")
        images.append(image.getvalue())
    return result, "".join(images)
