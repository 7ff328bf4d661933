"""Check false-alarm rates and power for rows grouped in events, and for high-cardinality categories."""

import numpy as np
import pytest
from scipy import stats

import steelyard as sy
from bench.reference.matched import REAL, SIMULATED

SHIFT = 0.5


def generate_events(rng, shift, n_events=500, size=3):
    """An event's rows have equal z and category, and correlated x. The log ratio is shift * z."""
    event = np.repeat(np.arange(n_events), size)
    z, common = rng.normal(shift, size=n_events)[event], rng.normal(size=n_events)[event]
    part = rng.choice(list("abcde"), n_events)[event]
    return {"z": z, "x": 0.6 * common + 0.8 * rng.normal(size=len(z)), "part": part, "event": event + int(shift * 1e6)}


def make_event_report(rng, slope=SHIFT, *, has_event_id=True, **sizes):
    source, target = generate_events(rng, 0, **sizes), generate_events(rng, SHIFT, **sizes)
    noise = rng.lognormal(-0.02, 0.2, len(source["z"]))[source["event"]]
    options = {"event_id": "event"} if has_event_id else {"features": ["x", "part"]}
    return sy.closure(source, target, ratio=np.exp(slope * source["z"]), z="z", conditional=noise, **options)


def make_duplicate_report(rng, slope=SHIFT):
    source, target = np.tile(rng.normal(size=(400, 2)), (5, 1)), rng.normal([SHIFT, 0], size=(2000, 2))
    return sy.closure(source, target, ratio=np.exp(slope * source[:, 0]))


def generate_codes(rng, frequencies, n_rows):
    return rng.choice(len(frequencies), n_rows, p=frequencies / frequencies.sum())


def make_category_report(rng, frequencies, n_rows, tilt=None, *, corrected=True):
    tilt = np.ones(len(frequencies)) if tilt is None else tilt
    source, target = generate_codes(rng, frequencies, n_rows), generate_codes(rng, frequencies * tilt, n_rows)
    samples = ({"code": np.char.add("c", codes.astype(str))} for codes in (source, target))
    return sy.closure(*samples, ratio=tilt[source] ** corrected)


@pytest.mark.parametrize(
    "make_report",
    [make_event_report, lambda rng, *slope: make_event_report(rng, *slope, has_event_id=False), make_duplicate_report],
    ids=["event_id", "detected events", "duplicates"],
)
def test_errors_are_summed_by_event(rng, make_report):
    reports = [make_report(rng) for _ in range(12)]
    assert "fail" not in [report.verdict for report in reports]
    assert np.median([f.after.min_p_value for report in reports for f in report.features.values()]) > 0.15
    assert make_report(rng, 0).verdict == "fail"


@pytest.mark.parametrize("kind", SIMULATED)
def test_true_ratios_do_not_fail_and_inverted_ratios_fail(kind):
    cases = [SIMULATED[kind](np.random.default_rng(seed)) for seed in range(2)]
    assert "fail" not in [sy.closure(**case).verdict for case in cases]
    if not kind.endswith(("Zipf values", "1,000 rows")):  # whose ratio is 1
        inverted = {key: 1 / cases[0][key] for key in ("ratio", "conditional") if key in cases[0]}
        assert sy.closure(**cases[0] | inverted).verdict == "fail"


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("kind", ["madgraph-z", "cms-mutau, with replacement", "flights"])
def test_true_ratios_do_not_fail_on_real_tables(kind):
    assert sy.closure(**REAL[kind](np.random.default_rng([7, 9]))).verdict != "fail"


def test_detected_events_are_reported(rng):
    assert any("4,000 rows make 2,400 events" in text for text in make_duplicate_report(rng).findings)


def test_duplicated_rows_have_the_errors_of_the_original_rows(rng):
    source, target = rng.normal(size=(2, 1500, 2))
    once, duplicated = (
        sy.closure(np.tile(source, (n, 1)), np.tile(target, (n, 1)), bins={0: [-1, 0, 1]}) for n in (1, 4)
    )
    first, second = once.features[0].after, duplicated.features[0].after
    assert second.design_effect == pytest.approx(4)
    assert (second.chi2, second.p_value) == pytest.approx((first.chi2, first.p_value))
    assert second.ks_p_value == pytest.approx(first.ks_p_value, abs=0.05)


def test_events_do_not_reduce_power_for_independent_variable(rng):
    source, target = ({"x": rng.normal(mean, size=4000), "run": rng.integers(100, size=4000)} for mean in (0, 0.2))
    report = sy.closure(source, target, event_id="run")
    assert report.features["x"].after.design_effect < 1.4
    assert report.verdict == "fail"


@pytest.mark.parametrize(("frequencies", "n_rows"), [(np.ones(500), 1000), (1 / np.arange(1, 1001), 20_000)])
def test_sparse_categories_have_uniform_p_values(rng, frequencies, n_rows):
    labels = [str(code) for code in range(len(frequencies))]
    trials = ([generate_codes(rng, frequencies, n_rows).astype(str) for _ in range(2)] for _ in range(40))
    filled = ([sy.histograms(rows, bins=labels)[0] for rows in pair] for pair in trials)
    assert stats.kstest([source.chi_square(target).p_value for source, target in filled], "uniform").pvalue > 0.01


def test_categorical_distance_excludes_sampling_noise(rng):
    null_report = make_category_report(rng, np.ones(2000), 8000)
    assert null_report.features["code"].after.ks > 0.2
    assert null_report.features["code"].after.size < 0.02
    assert (null_report.verdict, null_report.uncovered) == ("pass", 0)
    tilt = np.r_[200, np.ones(1999)]
    mismatch_report = make_category_report(rng, np.ones(2000), 8000, tilt, corrected=False)
    total_variation = 200 / tilt.sum()  # half is in one category, and half is too diffuse to detect
    assert total_variation / 3 < mismatch_report.features["code"].after.size < total_variation
    assert mismatch_report.verdict == "fail"
