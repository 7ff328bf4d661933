"""An `event_id` of several columns. The reference is one column that numbers the same events."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import steelyard as sy
from steelyard.cli.main import main
from steelyard.data.event_ids import factorize_events
from steelyard.data.sample import read_sample
from steelyard.reweighting.inputs import open_sample

NAMES = ["run", "event"]


def make_rows(rng, first_event, mean, event_count=400):
    """Return three rows an event. Neither `run` nor `event` identifies one, and float64 would merge all of `event`."""
    number = np.repeat(np.arange(first_event, first_event + event_count), 3)
    x = np.repeat(rng.normal(mean, 1, event_count), 3) + rng.normal(0, 0.1, len(number))
    event = np.uint64(2**63) + (number % 50).astype(np.uint64)
    return pd.DataFrame({"x": x, "run": number // 50, "event": event, "number": number})


@pytest.fixture
def samples(rng):
    return make_rows(rng, 0, 0), make_rows(rng, 400, 0.3)


def make_reweighter(event_id, features="x"):
    return sy.Reweighter(features, classifier=sy.HistogramClassifier(4), event_id=event_id)


@pytest.mark.parametrize("target_type", [np.int32, np.uint64, np.float64, object])
def test_ids_are_exact_in_any_mix_of_types(target_type):
    source = {"run": [1, 11, 1, 1, 1, 1], "event": np.array([11, 1, 2**62, 2**62 + 1, 2**62, 7])}
    target = {"run": [1, 2], "event": np.array([7, 7], target_type)}
    events = factorize_events([read_sample(rows, None, "rows") for rows in (source, target)], NAMES)
    assert pd.factorize(events)[0].tolist() == [0, 1, 2, 3, 2, 4, 4, 5]


def test_null_integer_is_an_error_unless_its_weight_is_zero():
    rows = pd.DataFrame({"run": 1, "event": pd.array([0, None, 1, None], "Int64"), "w": [1, 0, 1, 1]})
    with pytest.raises(ValueError, match=r"column 'event' .* missing value in row 3"):
        factorize_events([read_sample(rows, "w", "source")], NAMES)


def test_results_equal_those_of_one_column(samples, tmp_path):
    source, target = samples

    def compute_results(event_id):
        fitted = make_reweighter(event_id).fit(source, target)
        fitted.save(tmp_path / "model.steelyard")
        loaded = sy.load(tmp_path / "model.steelyard")
        assert loaded.event_id == event_id
        regressor = sy.CovariateShiftRegressor(LinearRegression(), reweighter=make_reweighter(event_id), flattening=1)
        return [
            *fitted.source_weights(),
            *loaded.templates(source, "x", bins=[-9, 0, 9]).squares,
            loaded.report(source, target).ess,
            sy.closure(source, target, features="x", event_id=event_id).ess,
            sy.estimate_mean(source, target, source["x"] ** 2, reweighter=make_reweighter(event_id)).stderr,
            *regressor.fit(source, source["x"], X_target=target).importance_,
            sy.ks(source["x"], target["x"], source_event_id=source[event_id]).p_value,
        ]

    np.testing.assert_allclose(compute_results(NAMES), compute_results("number"), rtol=1e-9)


def test_part_of_the_columns_is_ignored_in_new_rows(samples):
    source, target = (rows.drop(columns="number") for rows in samples)
    fitted = make_reweighter(NAMES, features=None).fit(source, target)
    assert fitted.model_.schema.names == ("x",)
    squares = fitted.templates(source[["x", "run"]], "x", bins=[-9, 9]).squares
    assert squares == pytest.approx([np.sum(fitted.weights(source) ** 2)])


@pytest.mark.parametrize("is_dask", [False, True])
def test_subsample_selects_each_event_separately(is_dask, rng, tmp_path):
    rows = make_rows(rng, 0, 0, event_count=1200)
    rows.to_parquet(tmp_path / "rows.parquet")
    large = dd.from_pandas(rows, npartitions=2) if is_dask else sy.Dataset(tmp_path / "rows.parquet", batch_size=1000)
    sample = open_sample(large, None, "source", [], event_id=NAMES, subsample_size=900)
    selected = rows.iloc[sample.population.sampled_indices]
    assert set(selected["number"].value_counts()) == {3}
    events_per_run = selected.groupby("run")["event"].nunique()
    assert len(events_per_run) == 24
    assert events_per_run.max() < 30  # of 50, each with a probability of 1/4


def test_command_line_takes_a_list(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in zip(("source", "target"), samples, strict=True):
        rows.drop(columns="number").to_csv(f"{name}.csv", index=False)
    flags = "--source source.csv --target target.csv --classifier histogram --event-id run,event -o out"
    assert main(["fit", *flags.split()]) == 0
    assert sy.load("out/model.steelyard").event_id == NAMES
    assert sy.run_closure("out/card.yml", "check").ess == pytest.approx(400)
