from pathlib import Path

import pytest
from sklearn.pipeline import Pipeline

import steelyard as sy
from steelyard.cards import classifiers
from steelyard.cards.card import options_to_overrides, resolve_settings
from steelyard.cards.card_text import read_card
from steelyard.cards.names import split_names

SAMPLES = "source: absent.root\ntarget: absent.root\n"


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("stage2: {clasifier: fast}", "unknown key stage2.clasifier; did you mean 'classifier'?"),
        ("csv: {Decimal: ','}", "unknown key csv.Decimal; did you mean 'decimal'?"),
        ("stage2: {classifier: boosting, parameters: {max_dept: 3}}", "stage2.parameters.max_dept for boosting; did"),
        ("classifier: os.system", "there is no classifier 'os.system'; the choices are: default"),
        ("seed: !!python/object/apply:os.getpid []", "card.yml, line 3: could not determine a constructor"),
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("stage2: {parameters: {a: 1, a: 2}}", "is given twice"),
        ("x: [a", "card.yml, line"),
        ("x: [a, [b]]", "x[1]: should be a valid string"),
        ("max_ratio: -1", "max_ratio: should be greater than 0, got -1"),
        ("strategy: amortised", "'non-amortized' or 'single', got 'amortised'"),
        ("stage1: fast", "stage1: should be a mapping"),
        ("folds: 500", "folds: should be less than or equal to 100"),
        ("replicas: 99999", "replicas: should be less than or equal to 10000"),
        ("x: [a, a]", "column 'a' 2 times"),
        ("z: [a]\nx: [a, b]\nkind: joint", "column 'a' 2 times"),
        ("x: [a]\nspectators: [a]", "column 'a' 2 times"),
        ("z: [a]", "--kind is required"),
        ("kind: conditional", "needs --z"),
        ("stage2: {mode: direct}", "needs kind: custom"),
        ("cut: a > (1", "cut: "),
        ("csv: {encoding: klingon}", "no text encoding"),
        (f"x: [{', '.join(f'c{i}' for i in range(2001))}]", "at most 2000"),
        ("x: " + "[" * 50 + "]" * 50, "at most 32 levels"),
        ("x: " + "[" * 5000 + "]" * 5000, "nesting"),
        ("x: &loop [*loop]", "at most 32 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20)), "200,000 values"),
        ("x: !include card.yml", "a card may"),
        ("x: !include nowhere.yml", "nowhere.yml: No such file"),
        ("# " + "long " * 900_000, "at most 4,194,304 bytes"),
        (f"a: &a {'b' * 100_000}\nx: [{'*a, ' * 50}]", "4,194,304 characters with its aliases expanded"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_card_is_rejected_before_data_is_read(steelyard, card, message):
    Path("card.yml").write_text(SAMPLES + card)
    assert message in steelyard("fit card.yml -o out").get_error_message()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--classifier xgboost --set stage2.parameters.max_depth=deep", "max_depth"),
        ("--classifier lightgbm --set stage2.parameters.num_leaves=0", "num_leaves"),
        (
            "--classifier lightgbm --set stage2.parameters.num_leafs=5",
            "for lightgbm; did you mean 'num_leaves'",
        ),
        ("--classifier xgboost --set stage2.parameters.max_dept=5", "max_dept for xgboost; did you mean 'max_depth'"),
        ("--set missing.X=-999", "missing.X is not in z or x; did you mean 'x'?"),
        ("--cut -z>0", "--flag=-value"),
        ("-j 0", "a number of cores"),
        ("z", "join the names by commas"),
        ("-o mc.parquet/out", "mc.parquet is not a writable directory"),
    ],
)
def test_invalid_flags_are_rejected_before_rows_are_read(steelyard, files, flags, message):
    result = steelyard("fit -o out", files, flags)
    assert message in result.get_error_message()
    assert "Reading" not in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set stage2.parameters.effort=hard", "effort must be"),
        ("--classifier histogram --set stage2.parameters.bins=[3,3]", "a count or increasing edges"),
        ("--classifier histogram --z z --kind joint --set stage1.parameters.bins=0", "bins"),
        ("--classifier logistic --set stage2.parameters.C=-1", "'C' parameter"),
        ("--classifier boosting --set stage2.parameters.max_iter=0", "'max_iter' parameter"),
        ("--classifier network --set stage2.parameters.activation=gelu", "'activation' parameter"),
    ],
)
def test_invalid_classifier_values_are_rejected_without_output(steelyard, files, flags, message):
    assert message in steelyard("fit -o out", files, flags).get_error_message()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("fast", {"n_jobs": 1}),
        ("histogram", {"bins": [1000, [0, 1, 2], 1000], "absolute": [1], "smoothing": 2}),
        ("logistic", {"C": 0.1, "max_iter": 500}),
        ("boosting", {"min_samples_leaf": 5000, "validation_fraction": 5000, "monotonic_cst": [1, 0, 0, 0]}),
        ("network", {"hidden_layer_sizes": [8, 8], "batch_size": 4096, "early_stopping": True, "max_iter": 10**6}),
        ("xgboost", {"n_estimators": 10**6, "max_depth": 9, "subsample": 0.001, "n_jobs": 1}),
        ("lightgbm", {"max_bin_by_feature": "5,5", "monotone_constraints": [1, 0]}),
        ("lightgbm", {"n_estimators": 10**6, "min_child_samples": 5000, "colsample_bytree": 0.1, "n_jobs": 1}),
    ],
)
def test_valid_classifier_parameters_are_accepted(name, parameters):
    classifier = classifiers.make_classifier(name, parameters, "stage2")
    final_estimator = classifier[-1] if isinstance(classifier, Pipeline) else classifier
    assert parameters.items() <= final_estimator.get_params().items()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("lightgbm", "{max_bin: 15, min_data_in_leaf: 50, early_stopping_round: 3}"),
        ("xgboost", "{max_bin: 15, early_stopping_rounds: 3}"),
        ("xgboost", "{booster: dart, rate_drop: 0.1, n_estimators: 10}"),
    ],
)
def test_booster_accepts_native_parameters(steelyard, files, name, parameters):
    Path("card.yml").write_text(f"stage2: {{classifier: {name}, parameters: {parameters}}}")
    assert steelyard("fit card.yml", files, "-j 1 -o out").status == 0
    low, high = sy.load("out/model.steelyard").ratio({"x": [-1.5, 1.5]})
    assert low < 1 < high


def test_read_card_expands_anchors_merges_includes_and_exponents(steelyard):
    Path("inner.yml").write_text("cap: 1e3")
    Path("card.yml").write_text("a: &a {p: 1, q: 2}\nb: {<<: *a, q: 3}\nc: !include inner.yml")
    assert read_card(Path("card.yml")) == {"a": {"p": 1, "q": 2}, "b": {"p": 1, "q": 3}, "c": {"cap": 1000.0}}


def test_included_files_count_toward_limits_and_are_named_in_errors(steelyard):
    Path("inner.yml").write_text(f"[{'1, ' * 1000}]")
    Path("card.yml").write_text(f"a: &a [!include inner.yml]\nb: [{'*a, ' * 300}]")
    with pytest.raises(ValueError, match="200,000 values"):
        read_card(Path("card.yml"))
    Path("inner.yml").write_text("a: 1\nb: !unknown 2")
    with pytest.raises(ValueError, match=r"inner\.yml, line 2"):
        read_card(Path("card.yml"))


def test_flags_override_card_and_paths_are_relative_to_it(steelyard):
    Path("cards").mkdir()
    Path("cards/run.yml").write_text(
        "source: &both {files: [a.root], tree: T, cut: a > 0, weight: w}\ntarget: *both\ncut: b > 0\nseed: 3\n"
        "stage2: {classifier: boosting, parameters: {max_depth: 2}, max_factor: 9}\nx: p, q"
    )

    def resolve_options(**options):
        return resolve_settings(Path("cards/run.yml"), options_to_overrides(options), Path())[0]

    from_card = resolve_options()
    assert (from_card.x, from_card.source.files, from_card.resolve_sample("source").cut) == (
        ["p", "q"],
        [str(Path("cards/a.root"))],
        "(b > 0) && (a > 0)",
    )
    overridden = resolve_options(
        target=["b.root", "c.root"], tree="U", cut="c>0", classifier="fast", x="r,hypot(p,q)", seed=4
    )
    assert (overridden.source.files, overridden.target.files) == (from_card.source.files, ["b.root", "c.root"])
    assert (overridden.resolve_sample("source").tree, overridden.resolve_sample("source").cut, overridden.seed) == (
        "U",
        "(c>0) && (a > 0)",
        4,
    )
    assert (overridden.classifier, overridden.stage2.classifier, overridden.stage2.max_factor) == ("fast", None, 9)
    assert overridden.x == ["r", "hypot(p,q)"]


@pytest.mark.parametrize("name", list(classifiers.CLASSIFIERS)[1:])
def test_every_listed_classifier_can_be_created(name):
    assert hasattr(classifiers.make_classifier(name, {}, "stage2"), "predict_proba")


def test_split_names_ignores_nested_commas():
    names = ["a", "where((a > 0) & (b > 0), abs(a), b)", "`mass, GeV`", "era == 'B,C'", "Muon_pt[0]"]
    assert split_names(", ".join(names)) == names


def test_aliased_regions_resolve_their_paths_once(steelyard):
    Path("cards").mkdir()
    Path("cards/run.yml").write_text(SAMPLES + "validation: {a: &region {source: other.root}, b: *region}")
    settings, _ = resolve_settings(Path("cards/run.yml"), {}, Path())
    assert [region.source.files for region in settings.validation.values()] == [[str(Path("cards/other.root"))]] * 2


def test_card_directory_is_not_a_glob_pattern(steelyard, files):
    Path("run[1]").mkdir()
    Path("mc.parquet").rename("run[1]/mc.parquet")
    Path("run[1]/card.yml").write_text("source: m*.parquet\ntarget: ../data.parquet\nx: x\nclassifier: histogram")
    assert steelyard("fit run[1]/card.yml -o out").status == 0
