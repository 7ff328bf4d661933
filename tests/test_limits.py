"""Each limit in docs/limits.md equals its constant, and is enforced within a bound on memory and CPU time.

Run as a script, this file imports the package once, forks a process for each limit, and prints the errors as JSON.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import steelyard as sy
from steelyard.cards import card_text, icenet, settings
from steelyard.cards.card import resolve_settings
from steelyard.data import categories, expressions, features, names, table
from steelyard.diagnostics.checks import variables
from steelyard.io import text
from steelyard.kernels import histograms, least_squares
from steelyard.learners import histogram
from steelyard.model import codec, variations
from steelyard.model.nodes import ComputedInput, Mapped, Network
from steelyard.reweighting import config, varied_samples
from steelyard.uncertainty import slopes, templates

PAGE = Path(__file__).parents[1] / "docs/limits.md"
MAX_CPU_SECONDS = 60
MAX_ADDED_BYTES = 4 << 30  # of address space, which thread stacks and allocators' arenas take too
ROWS = {"a": np.linspace(0, 1, 200), "b": np.linspace(0, 1, 200)[::-1] ** 2}
SAMPLES = "source: a.csv\ntarget: b.csv\n"


def fit_bins(bins=4, features="a", **options):
    return sy.Reweighter(features, classifier=sy.HistogramClassifier(bins), n_jobs=1, **options).fit(ROWS, ROWS)


def make_edges(bin_count):
    return np.linspace(0, 1, bin_count + 1)


def make_labels(count):
    return np.array([f"label {index}" for index in range(count)], object)


def write_file(name, content):
    Path(name).write_text(content)
    return Path(name)


def load_card(content):
    return resolve_settings(write_file("card.yml", content), {}, Path())[0]


def chain_definitions(count):
    define = {"d0": "a"} | {f"d{index + 1}": f"d{index} + 1" for index in range(count)}
    sy.Dataset(write_file("rows.csv", "a\n1\n"), define=define)


def read_long_row(byte_count):
    path = write_file("rows.csv", f"a,b\n1,x\n2,{'x' * 3 * byte_count}\n")
    sy.histograms(sy.Dataset(path), features=["a"])


def match_totals(keys):
    sy.Reweighter().fit(keys, sy.Totals(keys, np.ones(len(keys["a"]))))


def load_icenet_card(edge_count):
    binning = {"type": "1D", "hist_param": {"bins": [[0, 1, edge_count + 1]]}}
    block = {"reweight_param": {"reweight": True, "reweight_mode": "write", "var": ["z"], "diff_param": binning}}
    icenet.translate_card({"train_runmode": block, "eval_runmode": block}, Path())


def decode_repeated_records(count):
    part = square = Network((np.ones((2, 1)),), (np.zeros(1),))
    for _ in range(count.bit_length()):
        part = Mapped((ComputedInput(part),) * 2, square)
    arrays = bytearray()
    header = codec.encode_json(part, Mapped, arrays)
    codec.Decoder(memoryview(arrays)).decode_json(header, Mapped, "model")


def export_network(_):
    circuit.MAX_WEIGHTS = 100  # in this process only; so that a small network exceeds it
    fitted = fit_bins(features=None, n_replicas=0)
    network = Network((np.arange(100.0).reshape(2, 50) / 100, np.ones((50, 1))), (np.zeros(50), np.zeros(1)), "tanh")
    sy.Reweighter.from_model(replace(fitted.model_, stages={"joint": network})).to_correctionlib("network.json")


def fit_filled_bins(bin_count, **options):
    rows = {"a": np.linspace(0, 1, 2 * bin_count)}
    return sy.Reweighter(classifier=sy.HistogramClassifier([make_edges(bin_count)]), **options).fit(rows, rows)


# For each row of the table: its constant, and a function of that constant which exceeds it.
LIMITS = {
    "Features": (features.MAX_FEATURES, lambda n: sy.Reweighter().fit(np.eye(9, n + 1), np.eye(9, n + 1))),
    "Cells of a sparse matrix": (
        table.MAX_SPARSE_CELLS,
        lambda n: sy.histograms(sparse.eye_array(n // 1000 + 1, 1000, format="csr")),
    ),
    "Terms and operators of an expression": (
        expressions.MAX_EXPRESSION_NODES,
        lambda n: fit_bins(features=[f"a * ({' + '.join(['hypot(a, b)'] * (n // 2))})"]),
    ),
    "Definitions in a chain": (names.MAX_DEFINITION_DEPTH, chain_definitions),
    "Bytes in a row of a text file": (text.MAX_ROW_BYTES, read_long_row),
    "Folds": (config.MAX_FOLDS, lambda n: fit_bins(n_folds=n + 1)),
    "Replicas": (variations.MAX_REPLICAS, lambda n: fit_bins(n_replicas=n + 1)),
    "Variations": (
        varied_samples.MAX_VARIATIONS,
        lambda n: sy.Reweighter().fit([0.0], [0.0], variations=dict.fromkeys(map(str, range(n + 1)))),
    ),
    "Replicas times bins": (variations.MAX_DRAWS, lambda n: fit_filled_bins(n // 8_500, n_replicas=10_000)),
    "Cells of a `HistogramClassifier`": (histogram.MAX_CELLS, lambda n: fit_bins([make_edges(n // 100)] * 2, None)),
    "Cells of `Totals`": (histogram.MAX_CELLS, lambda n: match_totals(dict.fromkeys("abcd", make_labels(1000)))),
    "Text categories of an exact target": (
        categories.MAX_CATEGORIES,
        lambda n: match_totals({"a": make_labels(n + 1)}),
    ),
    "Bins of a report's variable": (variables.MAX_BINS, lambda n: sy.closure(ROWS, ROWS, bins=n + 1)),
    "Bins of `templates`": (templates.MAX_BINS, lambda n: fit_bins().templates(ROWS, "a", n + 1)),
    "Template bins times the fit's parameters": (
        slopes.MAX_SLOPES,
        lambda n: fit_filled_bins(n // 3_500).templates(ROWS, "a", 5_000),
    ),
    "Bins of a column in `histograms`": (histograms.MAX_BINS, lambda n: sy.histograms(ROWS, bins=1000 * n)),
    "Bins of one call to `histograms`": (
        histograms.MAX_TOTAL_BINS,
        lambda n: sy.histograms(np.eye(1000), bins=n // 100),
    ),
    "Categories of a column in `histograms`": (
        categories.MAX_CATEGORIES,
        lambda n: sy.histograms({"a": make_labels(n + 1)}),
    ),
    "Columns of least squares": (least_squares.MAX_COLUMNS, lambda n: sy.wls(np.eye(9, 10 * n), np.ones(9))),
    "Bytes of a card": (card_text.MAX_CARD_BYTES, lambda n: load_card("#" * (n + 1))),
    "Values in a card": (card_text.MAX_VALUES, lambda n: load_card(f"x: [{'a,' * 10 * n}]")),
    "Levels of nesting in a card": (card_text.MAX_NESTING, lambda n: load_card("- " * n**4)),
    "Files of a card": (
        card_text.MAX_INCLUDES,
        lambda n: load_card(f"- !include {write_file('part.yml', '1')}\n" * n),
    ),
    "Temperatures": (
        settings.MAX_TEMPERATURES,
        lambda n: load_card(f"{SAMPLES}stage2: {{temperatures: {list(range(1, n + 2))}}}"),
    ),
    "Validation regions": (
        settings.MAX_REGIONS,
        lambda n: load_card(f"{SAMPLES}validation: { {f'r{index}': 'a > 0' for index in range(n + 1)} }"),
    ),
    "Bin edges in an icenet card": (icenet.MAX_EDGES, load_icenet_card),
    "Records that a model file repeats": (codec.MAX_REPEATED, decode_repeated_records),
}
HAS_CORRECTIONLIB = find_spec("correctionlib") is not None  # it has no build for Python 3.15
if HAS_CORRECTIONLIB:
    from steelyard.model.export.correctionlib import circuit, forms

    LIMITS |= {
        "Cells of a correctionlib table": (
            forms.MAX_CELLS,
            lambda n: fit_bins([make_edges(int(n**0.5) + 1)] * 2, None, n_replicas=0, n_folds=2).to_correctionlib(
                "a.json"
            ),
        ),
        "Weights of a correctionlib network": (circuit.MAX_WEIGHTS, export_network),
    }
# These errors state another number than the table does.
OTHER_MESSAGES = {
    "Replicas times bins": r"n_replicas must be at most 8,\d{3} ",
    "Template bins times the fit's parameters": r"bins must be at most 3,\d{3} ",
    "Weights of a correctionlib network": "over 100 weights",
}


def limit_resources():
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    if sys.platform == "linux" and "ASAN_OPTIONS" not in os.environ:  # AddressSanitizer reserves terabytes
        page_count = int(Path("/proc/self/statm").read_text().split()[0])
        byte_count = page_count * resource.getpagesize() + MAX_ADDED_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (byte_count, byte_count))


def exceed_limit(name):
    constant, exceed = LIMITS[name]
    try:
        exceed(constant)
    except ValueError as error:
        return f"ValueError: {error}"
    return "no error"


def collect_errors():
    errors = {}
    for name in LIMITS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), limit_resources) as pool:
            future = pool.submit(exceed_limit, name)
            errors[name] = repr(future.exception()) if future.exception() else future.result()
    return errors


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("needs fork and resource limits")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, __file__], cwd=tmp_path_factory.mktemp("limits"), env=environment)
    return json.loads(output)


def test_documented_limits_equal_the_constants():
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) \|", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    rows = [row for row in rows if HAS_CORRECTIONLIB or "correctionlib" not in row[0]]
    assert dict(rows) == {name: f"{constant:,}" for name, (constant, _) in LIMITS.items()}


def test_each_limit_is_enforced_within_bounded_memory_and_time(errors, subtests):
    for name, (constant, _) in LIMITS.items():
        with subtests.test(name):
            expected = OTHER_MESSAGES.get(name, rf"\b({constant:,}|{constant})\b")
            assert re.match(rf"ValueError: .*{expected}", errors[name], re.DOTALL), errors[name]


def test_card_accepts_ten_thousand_long_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    urls = [f"root://example.invalid//store/{'directory/' * 16}{index}.root" for index in range(10_000)]
    assert load_card(card_text.format_card({"source": urls, "target": "b.csv"})).source.files == urls


if __name__ == "__main__":
    print(json.dumps(collect_errors()))
