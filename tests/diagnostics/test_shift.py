"""Check the drivers and the regions of a report, and the findings derived from them."""

import numpy as np
import pytest

import steelyard as sy
from bench.reference.mismodelled import MISMODELLINGS, make_faulty_samples


@pytest.mark.parametrize(("factor", "verdict"), [(2, "warn"), (10, "fail"), (0.1, "fail")])
@pytest.mark.parametrize("sign", [1, -1])
def test_mismodeled_tail_is_reported_with_range_and_factor(rng, factor, verdict, sign):
    source, target = rng.normal(size=(2, 50_000, 2))
    report = sy.closure(source, target, target_weight=np.where(sign * target[:, 0] > 2.41, factor, 1.0))
    [condition] = (region := report.differences[0]).conditions
    assert (report.verdict, condition.name) == (verdict, 0)
    assert min(sign * condition.low, sign * condition.high) == pytest.approx(2.41, abs=0.12)
    assert region.target / region.source == pytest.approx(factor, rel=0.25)
    assert any("by a factor of" in text and region.where in text for text in report.findings)
    assert not any("too little to matter" in text for text in report.findings)


def test_two_dimensional_mismatch_is_detected_after_reweighting(rng):
    source, target = rng.random((2, 30_000, 4))
    in_box = (np.abs(target[:, 1] - 0.3) < 0.05) & (target[:, 3] > 0.9)
    report = sy.closure(source, target, ratio=np.ones(30_000), target_weight=np.where(in_box, 3, 1))
    actual = [(c.name, c.low, c.high) for c in report.differences[0].conditions]
    np.testing.assert_allclose(actual, [(1, 0.25, 0.35), (3, 0.9, 1)], atol=0.02)
    assert report.verdict != "pass"


def test_identical_distributions_have_no_regions_or_drivers(rng):
    reports = [sy.closure(*rng.normal(size=(2, 3000, 6))) for _ in range(10)]
    assert sum(bool(report.differences) for report in reports) <= 1
    assert sum(report.drivers[0].share > 0 for report in reports) <= 1


def test_broad_shift_gives_no_nested_ranges(rng):
    regions = sy.closure(rng.normal(size=20_000), rng.normal(0.7, size=20_000)).differences_before
    ends = sorted((region.conditions[0].low, region.conditions[0].high) for region in regions)
    assert len(ends) >= 2
    assert np.all(np.diff(ends, axis=0) > 0)  # no range contains another


@pytest.mark.parametrize("distortion", MISMODELLINGS)
def test_distorted_variables_are_the_leading_drivers(rng, distortion):
    source, target, distorted = make_faulty_samples(rng, distortion, n_rows=8000, n_variables=8)
    drivers = sy.closure(source, target).drivers
    assert {driver.name for driver in drivers[: len(distorted)]} == distorted
    assert sum(driver.share for driver in drivers) == pytest.approx(1)
    assert np.all(np.diff([driver.share for driver in drivers]) <= 0)


def test_correlated_variable_is_not_a_driver_and_category_is(rng):
    def make_sample(mean, probabilities):
        x = rng.normal(mean, size=10_000)
        return {
            "correlated": x + 0.3 * rng.normal(size=10_000),
            "x": x,
            "c": rng.choice(["a", "b"], 10_000, p=probabilities),
        }

    drivers = sy.closure(make_sample(0, [0.5, 0.5]), make_sample(0.5, [0.35, 0.65])).drivers
    assert [driver.name for driver in drivers] == ["x", "c", "correlated"]
    assert drivers[2].share < 0.02


def test_excess_of_zeros_is_attributed_to_spectator_value(rng):
    def make_sample(run, zero_probability):
        energy = rng.gamma(3, 10, len(run)) * (rng.random(len(run)) > zero_probability)
        return {"energy": energy, "eta": rng.normal(size=len(run)), "run": run}

    run = rng.integers(100, 120, 20_000)
    source, target = make_sample(np.ones(20_000, int), 0.002), make_sample(run, np.where(run == 107, 0.6, 0.003))
    report = sy.closure(source, target, ratio=np.where(source["energy"] == 0, 16.5, 0.97), spectators="run")
    region, fraction = report.differences_before[0], np.mean(target["energy"] == 0)
    assert str(region).startswith(f"'energy' is 0: {100 * fraction:.1f}% of the target, 0.")
    assert str(region.concentration.condition) == "'run' is 107"
    assert region.squared_weights == pytest.approx(1 / 3, abs=0.1)
    assert report.drivers[0].name == "energy"
    assert any("'run' is 107" in text and "cut them from both samples" in text for text in report.findings)
    assert not any("classifier" in text for text in report.findings)


def test_point_mass_region_excludes_adjacent_values(rng):
    for _ in range(10):
        source, target = (
            rng.gamma(3, size=5000) * (rng.random(5000) > zero_probability) for zero_probability in (0.003, 0.04)
        )
        assert sy.closure(source, target).differences[0].where == "column 0 is 0"


@pytest.mark.parametrize("value", [np.nan, "rare"])
def test_missing_values_and_categories_are_regions(rng, value):
    def make_sample(fraction):
        regular = rng.choice(list("abcdef"), 8000) if value == "rare" else rng.normal(size=8000)
        return {"v": np.where(rng.random(8000) < fraction, value, regular), "x": rng.normal(size=8000)}

    region = sy.closure(make_sample(0.005), make_sample(0.03)).differences[0]
    assert region.where == ("'v' is 'rare'" if value == "rare" else "'v' is missing")
