from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from scipy.special import expit

import steelyard as sy
from steelyard.cards.icenet import translate_card


def make_card(train="write", deploy="LR", *, plots=None, diff=None, **param):
    """Return an icenet card. `deploy` is Stage 1's mode in evaluation, "off" or "load-skip"."""
    training = {"reweight": True, "reweight_mode": train, "var": ["z"], "diff_param": diff or {}} | param
    evaluation = {
        "reweight": deploy != "off",
        "reweight_mode": "load-skip" if deploy == "load-skip" else "load",
        "diff_param": (diff or {}) | ({} if deploy in ("off", "load-skip") else {"AIRW_param": {"mode": deploy}}),
    }
    return {
        "train_runmode": {"reweight_param": training},
        "eval_runmode": {"reweight_param": evaluation},
        "plot_param": {"OBS_reweight": plots or {}},
    }


def translate_settings(data):
    return translate_card(data, Path("saved"))[0]


def make_binning(kind="1D", **hist_param):
    return {"type": kind, "hist_param": hist_param}


@pytest.mark.parametrize(
    ("train", "deploy", "strategy", "kind"),
    [
        ("write", "LR", "amortized", "joint"),
        ("write", "off", "amortized", "conditional"),
        ("load", "load-skip", "amortized", "conditional"),
        ("write", "identity", "amortized", "conditional"),
        ("write-skip", "inverse-LR", "non-amortized", "conditional"),
        ("write-skip", "off", "non-amortized", "joint"),
        ("load-skip", "load-skip", "non-amortized", "joint"),
        ("write", "DeepEfficiency", "amortized", "custom"),
    ],
)
def test_run_modes_select_strategy_and_kind(train, deploy, strategy, kind):
    settings = translate_settings(make_card(train, deploy))
    assert (settings["strategy"], settings["kind"]) == (strategy, kind)
    assert settings["stage1"]["load"] == ("saved" if "load" in train else None)


def test_type_ii_accepts_binned_stage1():
    settings = translate_settings(
        make_card("write-skip", "inverse-LR", diff=make_binning("pseudo-ND", bins=[[0, 1, 3]], max_reg=5))
    )
    assert (settings["kind"], settings["stage1"]["max_factor"]) == ("conditional", 5)
    assert settings["stage1"]["parameters"] == {"bins": [[0, 0.5, 1]], "combine": "product"}


def test_normalize_follows_equal_frac_without_renorm_origin():
    assert translate_settings(make_card())["normalize"] == "source"
    assert translate_settings(make_card(equal_frac=False))["normalize"] == "target"


@pytest.mark.parametrize("off", [{"reweight": False}, {"differential": False}])
def test_disabled_stage1_selects_single_strategy(off):
    settings = translate_settings(make_card(deploy="off", **off))
    assert (settings["kind"], settings["z"], settings["strategy"]) == ("joint", ["z"], "single")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_card("write", "inverse-LR"), r"no meaningful ratio\nSet eval_runmode.*AIRW_param.mode to LR"),
        (make_card("write-skip", "LR"), r"counts z twice\nSet eval_runmode.*AIRW_param.mode to inverse-LR"),
        (make_card(diff={"AIRW_param": {"mode": "direct"}}), "train_runmode.*mode must be LR"),
        (make_card(diff={"var": ["x"]}), r"reweight_param.var is \['z'\], but .*diff_param.var is \['x'\]"),
        (
            make_card(diff={"AIRW_param": {"maxreg": 3}}),
            "unknown key train_runmode.*AIRW_param.maxreg; did you mean 'max_reg'",
        ),
        (make_card(plots={"maxw": 3}), "unknown key plot_param.OBS_reweight.maxw; did you mean 'maxW'"),
        (make_card() | {"plot_param": {"OBS_reweigt": {}}}, "did you mean 'OBS_reweight'"),
        (make_card(plots={"C0": 1, "C1": 0}), "OBS_reweight.C0 and C1 must be 0 and 1"),
        (make_card(reference_class=2), "reference_class: should be 0 or 1"),
        (
            make_card(reference_class=0) | {"eval_runmode": {"reweight_param": {"reference_class": 1}}},
            "reference_class must be train_runmode's, 0, got 1",
        ),
        (make_card(plots={"lambda_shrink": 2}), "lambda_shrink"),
        (make_card(var=None), "must list the z columns"),
        (make_card(diff=make_binning("2D", bins=[[0, 1, 5]])), "2D does not match the 1 variables"),
        (make_card(diff=make_binning()), r"hist_param.bins: should be a valid list"),
        (make_card(diff=make_binning(bins=[[0, 1, 1e9]])), "2 to 10,000 edges"),
        (make_card(diff=make_binning(bins=[[-2, 2, 5]], transform=["square"])), "increasing edges"),
    ],
)
def test_errors_name_the_key(data, message):
    with pytest.raises(ValueError, match=message):
        translate_settings(data)


@pytest.mark.parametrize(
    ("bins", "binmode", "transform", "edges"),
    [
        ([0, 4, 3], "linear", None, [0, 2, 4]),
        ([1, 100, 3], "log10", None, [1, 10, 100]),
        ([1, 100, 3], "linear", "log10", [1, 10, 100]),
        ([10, 1e4, 3], "log10", "log10", [10, 100, 1e4]),
        ([1, 9, 3], "linear", "sqrt", [1, 4, 9]),
        ([1, 7, 3], "linear", "square", [1, 5, 7]),
        ([1, 2, 5], "edges", "log10", [1, 2, 5]),
    ],
)
def test_bin_edges_follow_binmode_and_transform(bins, binmode, transform, edges):
    stage1 = translate_settings(make_card(diff=make_binning(bins=[bins], binmode=[binmode], transform=[transform])))[
        "stage1"
    ]
    np.testing.assert_allclose(stage1["parameters"]["bins"], [edges])


def test_card_with_anchors_includes_and_unused_keys(steelyard, files):
    Path("cards").mkdir()
    Path("stage1.yml").write_text(
        "equal_frac: true\ndiff_param:\n  var: [z]\n  type: AIRW\n  renorm_weight_to_count: True\n  maxevents: 1000\n"
        "  hist_param: {bins: not read}\n  AIRW_param: {active_model: xgb, max_reg: 1.2, mode: LR}"
    )
    Path("cards/tune.yml").write_text(
        "mva_param: &MVA {signal_class: 1}\n"
        "train_runmode: {<<: *MVA, reweight: true, reweight_mode: write, reweight_param: &RW !include stage1.yml }\n"
        "eval_runmode: {reweight: true, reweight_mode: load, reweight_param: *RW}\n"
        "plot_param: {ROC: {}, OBS_reweight: {EPS: 1.0E-8, renorm_origin: 1, tau_values: [1.0, 2.0]}}"
    )
    result = steelyard("fit cards/tune.yml", files, "--classifier logistic -o out")
    (note,) = [line for line in result.err.splitlines() if "not used" in line]
    assert all(key in note for key in ("mva_param", "signal_class", "active_model", "plot_param.ROC", "EPS"))
    weights = pq.read_table("out/weights.parquet").to_pandas()
    assert (weights["weight"].sum(), weights["weight@2"].sum()) == pytest.approx((1200, 1200))
    assert weights["ratio@2"].std() < weights["ratio"].std()
    assert "Stage 2 temperature" in result.out
    assert sy.load("out/model.steelyard").ratio({"z": [9.0]}, kind="marginal") == pytest.approx(1.2)


@pytest.fixture
def fit(steelyard, files):
    def run_fit(data, flags):
        Path("icenet.yml").write_text(yaml.safe_dump(data))
        return steelyard("fit icenet.yml", files, "--classifier histogram", flags)

    return run_fit


@pytest.mark.parametrize(
    ("deploy", "origin", "param", "expected"),
    [
        ("LR", 0, {}, "target"),
        ("LR", 1, {}, "target"),
        ("LR", None, {}, "target"),
        ("load-skip", 0, {}, "target"),
        ("off", 0, {}, "source"),
        ("off", None, {}, "source"),
        ("off", None, {"equal_frac": False}, "target"),
        ("LR", 0, {"equal_frac": False}, "source"),
        ("LR", 0, {"equal_frac": False, "reference_class": 0}, "target"),
        ("LR", 1, {"equal_frac": False, "reference_class": 0}, "source"),
        ("LR", 1, {"reference_class": 0}, "target"),
        ("LR", None, {"diff": {"renorm_weight_to_count": True}}, "target rows"),
        ("LR", 0, {"diff": {"renorm_weight_to_count": True}, "equal_frac": False}, "source rows"),
        ("load-skip", 0, {"diff": {"renorm_weight_to_count": True}}, "target"),
    ],
)
def test_weights_have_icenet_yield(fit, samples, deploy, origin, param, expected):
    source, target = (rows["w"].to_numpy() for rows in samples)
    yields = {"source": source.sum(), "target": 5 * target.sum(), "source rows": 1500, "target rows": 1200}
    data = make_card(deploy=deploy, plots={"renorm_origin": origin}, **param)
    flags = "--target-weight 5*w --no-preserve-z --set stage1.parameters.bins=4 --set stage2.parameters.bins=4 -o out"
    assert fit(data, flags).status == 0
    weights = pq.read_table("out/weights.parquet")["weight"].to_numpy()
    assert (len(weights), weights.sum()) == (len(source), pytest.approx(yields[expected], rel=0.03))


def test_custom_modes_caps_and_shrinkage_are_applied(fit, steelyard, samples):
    plots = {"transform_mode": "direct", "maxW": 0.6, "lambda_shrink": 0.25, "renorm_origin": None}
    assert (
        "no density ratio" in fit(make_card("write-skip", "DeepEfficiency", plots=plots), "--no-preserve-z -o out").err
    )
    reweighter = sy.ConditionalReweighter(
        "z", "x", strategy="non-amortized", stage1=sy.HistogramClassifier(), stage2=sy.HistogramClassifier()
    )
    logits = reweighter.fit(*samples, source_weight="w").training_.logits
    second = np.log(np.minimum(expit(logits["stage2"]), 0.6))
    expected = np.exp(0.75 * second + 0.25 * second.mean()) / expit(logits["stage1"])
    weights = pq.read_table("out/weights.parquet")
    np.testing.assert_allclose(weights["weight"], expected * samples[0]["w"].to_numpy())
    assert "no density ratio" in steelyard("apply out/model.steelyard mc.parquet -o w.csv").err


def test_saved_stage1_is_loaded_by_later_runs(fit):
    folded = make_binning(bins=[[0, 3, 6]], transform=["square"])
    assert "no saved Stage 1" in fit(make_card("load", diff=folded), "-o first").get_error_message()
    assert fit(make_card("write", diff=folded), "-o first").status == 0
    saved = "--stage1 first/stage1.steelyard -o second"
    assert "other settings" in fit(make_card("load", diff=make_binning(bins=[[0, 3, 7]])), saved).get_error_message()
    assert "fitted on z = ['z']" in fit(make_card("load", diff=folded), f"--z w {saved}").get_error_message()
    assert fit(make_card("load", diff=folded), f"--cut x>0 {saved}").status == 0
    grid = {"z": np.linspace(-2.9, 2.9, 12)}
    first, second = (
        sy.load(f"{directory}/model.steelyard").ratio(grid, kind="marginal") for directory in ("first", "second")
    )
    np.testing.assert_array_equal(second, first)
    np.testing.assert_array_equal(first, first[::-1])  # z and -z share a bin
    assert np.ptp(first) > 0
