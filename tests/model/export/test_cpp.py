"""Test the C++ export. The headers of all cases are compiled into one program, with warnings as errors."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from steelyard.data.schema import Feature
from steelyard.model.export.cpp import export_cpp
from steelyard.model.metadata import CardNotes
from steelyard.model.nodes import External, Grid, Sum
from tests.model.export.cases import (
    CASE_NAMES,
    compute_variation_weights,
    get_case,
    get_varied_case,
    make_one_stage_model,
)

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wsign-conversion", "-Wfloat-equal"]
WITH_REPLICAS = ["fitted_bins", "stored_totals", "stored_default", "fitted_line", "released_binned"]
PROGRAM = """
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

// Each argument is a line of hexadecimal bytes, after an x.
struct Argument {
  std::string bytes;
  operator std::string_view() const { return bytes; }
  operator double() const { return std::strtod(bytes.c_str(), nullptr); }
};

void run(const char* name, int n_rows, int n_arguments, void (*call)(const Argument*, std::FILE*)) {
  std::ifstream in(std::string(name) + ".in");
  std::FILE* out = std::fopen((std::string(name) + ".out").c_str(), "w");
  for (int row = 0; row < n_rows; ++row) {
    Argument a[16];
    for (int i = 0; i < n_arguments; ++i) {
      std::string line;
      in >> line;
      for (std::size_t k = 1; k < line.size(); k += 2) a[i].bytes += char(std::stoi(line.substr(k, 2), nullptr, 16));
    }
    try {
      call(a, out);
    } catch (const std::domain_error& error) {
      std::fputs("error ", out);
      for (const char* c = error.what(); *c; ++c) std::fputc(*c == '\\n' ? ' ' : *c, out);
    }
    std::fputc('\\n', out);
  }
  std::fclose(out);
}
"""


def format_call(name):
    n = len(get_case(name).features)
    arguments = ", ".join(f"a[{position}]" for position in range(n))
    body = f'std::fprintf(out, "%a %a", {name}::ratio({arguments}), {name}::log_ratio({arguments}));'
    if name in WITH_REPLICAS:
        weight = f"{name}::replica_ratios({arguments})[r] * {name}::replica_target_scales[r]"
        body += f'for (std::size_t r = 0; r < {name}::n_replicas; ++r) std::fprintf(out, " %a", {weight});'
    return (
        f'std::thread(run, "{name}", {len(get_case(name))}, {n}, +[](const Argument* a, std::FILE* out) {{ {body} }})'
    )


@pytest.fixture(scope="module")
def compiler():
    return shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++") or pytest.skip("needs g++ or clang++")


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, compiler):
    """The output lines of the program, one per row, by case name."""
    directory = tmp_path_factory.mktemp("headers")
    for name in CASE_NAMES:
        export_cpp(get_case(name).model, get_case(name).kind, directory / f"{name}.hpp", replicas=name in WITH_REPLICAS)
        lines = (f"x{str(value).encode().hex()}\n" for row in get_case(name).iterate_arguments() for value in row)
        (directory / f"{name}.in").write_text("".join(lines))
    includes = "".join(f'#include "{name}.hpp"\n' for name in [*CASE_NAMES, CASE_NAMES[0]])
    calls = ", ".join(map(format_call, CASE_NAMES))
    main = f"int main() {{ std::thread all[] = {{{calls}}}; for (auto& t : all) t.join(); }}"
    (directory / "main.cpp").write_text(includes + PROGRAM + main)
    (directory / "other.cpp").write_text(
        f'#include "{CASE_NAMES[0]}.hpp"\nauto* from_a_second_file = {CASE_NAMES[0]}::ratio;\n'
    )
    command = [compiler, "-std=c++17", *WARNINGS, "-Werror", "-pthread", "main.cpp", "other.cpp", "-o", "main"]
    subprocess.run(command, cwd=directory, check=True)
    subprocess.run([directory / "main"], cwd=directory, check=True)
    return {name: (directory / f"{name}.out").read_text(encoding="utf-8").splitlines() for name in CASE_NAMES}


def parse_results(lines):
    return np.array([[*map(float.fromhex, line.split())] for line in lines if not line.startswith("error")])


@pytest.mark.parametrize("name", CASE_NAMES)
def test_header_matches_model_ratios_and_errors(outputs, name):
    expected = get_case(name).expected
    assert [line.startswith("error") for line in outputs[name]] == np.isnan(expected).tolist()
    ratio, log_ratio, *_ = parse_results(outputs[name]).T
    np.testing.assert_allclose(ratio, expected[~np.isnan(expected)], rtol=1e-5)
    np.testing.assert_allclose(np.exp(log_ratio), ratio, rtol=1e-14)


def test_models_with_equal_names_link_separately(tmp_path, compiler):
    for year, log_ratio in ((2017, 1.0), (2018, 2.0)):
        (tmp_path / str(year)).mkdir()
        export_cpp(make_one_stage_model(Sum((), (), log_ratio)), "joint", tmp_path / str(year) / "met.hpp")
    (tmp_path / "a.cpp").write_text(
        '#include "2017/met.hpp"\ndouble log_ratio_2017() { return met::log_ratio(0, 0, 0); }\n'
    )
    main = "double log_ratio_2017();\nint main() { return int(10 * log_ratio_2017() + met::log_ratio(0, 0, 0)); }\n"
    (tmp_path / "b.cpp").write_text(f'#include "2018/met.hpp"\n{main}')
    subprocess.run([compiler, "-std=c++17", "a.cpp", "b.cpp", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 12


def test_constants_match_model_scales(tmp_path):
    model = get_case("fitted_bins").model
    model = replace(model, ratio_specs={"joint": replace(model.ratio_specs["joint"], seen_scale=1.25)})
    exported = export_cpp(model, "joint", tmp_path / "met.hpp")
    constants = dict(re.findall(r"constexpr double (\w*scale) = (.*);", exported.path.read_text()))
    assert float(constants["scale"]) == exported.scale == model.get_scale("joint")
    assert (
        float(constants["target_scale"]) * float(constants["seen_scale"]) == model.get_scale("joint", "target") * 1.25
    )
    assert "for training rows, multiply by 1.25" in str(exported)


def test_statement_count_is_independent_of_replica_count(tmp_path):
    def count_statements(n):
        model = get_case("fitted_line").model
        model = replace(model, uncertainty=replace(model.uncertainty, n_replicas=n))
        return export_cpp(model, "joint", tmp_path / "met.hpp", replicas=True).path.read_text().count(";\n")

    assert count_statements(200) == count_statements(5)


def test_error_message_names_column(outputs):
    assert (
        "error column 'side' has an infinity or an unknown category, for which no ratio was learned"
        in outputs["encoding_table"]
    )


@pytest.mark.parametrize("name", WITH_REPLICAS)
def test_replica_weights_match_model(outputs, name):
    expected = get_case(name).model.predict(get_case(name).rows, 1.0, replicas=True, normalize="target")
    np.testing.assert_allclose(parse_results(outputs[name])[:, 2:], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("file", "namespace"),
    [("met.hpp", "met"), ("met-v2.1.h", "met_v2_1"), ("2018.hpp", "ratio_2018"), ("signal.hpp", "ratio_signal")],
)
def test_namespace_is_sanitized_file_name(tmp_path, file, namespace):
    exported = export_cpp(make_one_stage_model(Sum((), ())), "joint", tmp_path / file)
    assert f"double {namespace}::ratio(double 0, double 1, double 2)" in str(exported)
    assert f"\nnamespace {namespace} {{\n" in exported.path.read_text()


def test_header_is_ascii_with_escaped_names(tmp_path):
    model = get_case("encoding_table").model
    model = replace(model, ratio_specs={"\n#error": model.ratio_specs["joint"]})
    header = export_cpp(model, "\n#error", tmp_path / "text.hpp").path.read_bytes().decode("ascii")
    assert header.count("\n#error") == 1  # the guard against -ffast-math
    assert not any(mark in header for mark in ("\\\n", "??", "*/", '"); abort'))


def test_unsupported_model_raises(tmp_path):
    with pytest.raises(TypeError, match=r"SVC.*exported to C\+\+"):
        export_cpp(make_one_stage_model(External(np.sum, 3, "SVC")), "joint", tmp_path / "a.hpp")
    with pytest.raises(ValueError, match="no replicas"):
        export_cpp(make_one_stage_model(Sum((), ())), "joint", tmp_path / "a.hpp", replicas=True)
    assert not list(tmp_path.iterdir())


VECTOR_PROGRAM = r"""
#include <cstdio>

template <class T>
class SmallVector {
 public:
  SmallVector() = default;
  explicit SmallVector(std::size_t size) : values_(size) {}
  SmallVector(std::initializer_list<T> values) : values_(values) {}
  std::size_t size() const { return values_.size(); }
  T& operator[](std::size_t index) { return values_[index]; }
  const T& operator[](std::size_t index) const { return values_[index]; }

 private:
  std::vector<T> values_;
};

template <class Values>
void print_values(const char* name, const Values& values) {
  std::printf("\n%s:", name);
  for (std::size_t i = 0; i < values.size(); ++i) std::printf(" %.17g", values[i]);
}

template <class Function>
void print_error(const char* name, Function function) {
  try {
    function();
  } catch (const std::invalid_argument& error) {
    std::printf("\n%s:%s", name, error.what());
  }
}

int main() {
  const SmallVector<float> x{-1.5f, 0.25f, 1.0f};
  const SmallVector<int> y{1, -1, 0};
  static_assert(std::is_same_v<decltype(bins_weight(x, y)), SmallVector<double>>);
  static_assert(std::is_same_v<decltype(bins_weight(1.0f, 2L)), double>);
  static_assert(bins_variation_names[bins_variation_index("top_down")] == "top_down");
  print_values("vectors", line_weight(x, y));
  print_values("scalar y", line_weight(x, 1L));
  print_values("scalar x", line_ratio(0.25, std::array<int, 3>{1, -1, 0}));
  print_values("empty", line_weight(SmallVector<float>(), 1));
  print_values("text", text_ratio(std::vector<std::string>{"v", "u"}, 0.5));
  print_values("scalar text", text_ratio(std::string("v"), x));
  print_values("literal text", text_ratio("v", x));
  print_values("replica", line_replica_weights(x, y)[2]);
  print_values("target scales", bins_variation_target_scales);
  print_values("scalars", bins_variation_ratios(x[0], y[0]));
  for (const auto& weights : bins_variation_weights(x, y)) print_values("bins", weights);
  for (const auto& weights : line_variation_weights(x, y)) print_values("line", weights);
  print_error("sizes", [&] { line_weight(x, SmallVector<int>{1, 2}); });
  print_error("name", [] { line_variation_index("top"); });
}
"""
VECTOR_ROWS = {"x": np.array([-1.5, 0.25, 1.0]), "y": np.array([1.0, -1.0, 0.0])}


@pytest.fixture(scope="module")
def vector_outputs(tmp_path_factory, compiler):
    """The output of `VECTOR_PROGRAM`, by the name that starts each line."""
    directory = tmp_path_factory.mktemp("vectors")
    grid = Grid((0,), (np.array([0.5]),), np.log([2.0, 3.0, 1.0]))
    text_model = make_one_stage_model(grid, (Feature("c", ("u", "v"), dtype="text"), Feature("x")))
    export_cpp(text_model, "joint", directory / "text.hpp")
    for name in ("bins", "line"):
        export_cpp(get_varied_case(name).model, "joint", directory / f"{name}.hpp", replicas=True)
    includes = "".join(f'#include "{name}.hpp"\n' for name in ("text", "bins", "line"))
    (directory / "main.cpp").write_text(includes + VECTOR_PROGRAM)
    subprocess.run([compiler, "-std=c++17", *WARNINGS, "-Werror", "main.cpp", "-o", "main"], cwd=directory, check=True)
    results = defaultdict(str)
    for line in subprocess.check_output([directory / "main"], text=True).strip().splitlines():
        name, _, text = line.partition(":")
        results[name] += text
    return dict(results)


def assert_printed_values(text, expected):
    np.testing.assert_allclose(np.array(text.split(), float), np.ravel(expected).astype(float), rtol=1e-5, strict=True)


def test_global_functions_broadcast_scalars_and_vectors(vector_outputs):
    predict = get_varied_case("line").model.predict
    for name, expected in {
        "vectors": predict(VECTOR_ROWS),
        "scalar y": predict(VECTOR_ROWS | {"y": np.ones(3)}),
        "scalar x": predict(VECTOR_ROWS | {"x": np.full(3, 0.25)}, output="ratio"),
        "empty": [],
        "text": [3, 2],
        "scalar text": [3, 3, 3],
        "literal text": [3, 3, 3],
        "replica": predict(VECTOR_ROWS, replicas=True)[:, 2],
    }.items():
        assert_printed_values(vector_outputs[name], expected)
    assert vector_outputs["sizes"] == "vector arguments must have equal sizes, got 3 and 2"


def test_variations_match_model(vector_outputs):
    cases = {name: replace(get_varied_case(name), rows=VECTOR_ROWS) for name in ("bins", "line")}
    for name, case in cases.items():
        assert_printed_values(vector_outputs[name], compute_variation_weights(case, "auto").T)
    ratios = compute_variation_weights(cases["bins"], None)[0]
    assert_printed_values(vector_outputs["scalars"], ratios)
    assert_printed_values(
        vector_outputs["target scales"], compute_variation_weights(cases["bins"], "target")[0] / ratios
    )
    assert vector_outputs["name"].endswith("'top'; the variations are: top_up, generator, top_down, scale")


@pytest.mark.parametrize(
    ("feature", "objects", "function"),
    [("Jet_pt", None, "Jet_weight"), ("Jet_pt", "Jet", "get_Jet_weight"), ("log(Jet_ratio)", None, "get_Jet_weight")],
)
def test_global_names_differ_from_known_columns(tmp_path, feature, objects, function):
    model = make_one_stage_model(Sum((), ()), (Feature(feature),))
    model = replace(model, metadata=replace(model.metadata, card=CardNotes(objects=objects)))
    exported = export_cpp(model, "joint", tmp_path / "Jet.hpp")
    assert f" {function}(...)" in str(exported)
    assert f"auto {function}(" in exported.path.read_text()


def run_root_macro(directory, lines):
    """Run statements in ROOT's interpreter, after including met.hpp. Return the last line of output."""
    if shutil.which("root"):
        command = ["root", "-l", "-b", "-q", "job.C"]
    elif find_spec("ROOT"):
        command = [sys.executable, "-c", "import ROOT; ROOT.gROOT.Macro('job.C')"]
    else:
        pytest.skip("needs ROOT: `root` on the PATH, or its Python module")
    (directory / "job.C").write_text('#include "met.hpp"\nvoid job() {\n' + "\n".join(lines) + "\n}\n")
    run = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "warning" not in run.stderr
    return run.stdout.splitlines()[-1]


def test_header_works_in_multithreaded_rdataframe(tmp_path):
    case = get_case("released_default")
    export_cpp(case.model, case.kind, tmp_path / "met.hpp")
    lines = ["ROOT::EnableImplicitMT(2);", f"ROOT::RDF::RNode rows = ROOT::RDataFrame({len(case)});"]
    for i, values in enumerate(zip(*case.iterate_arguments(), strict=True)):
        element = "std::string" if case.features[i].is_text else "double"
        lines.append(f"static const {element} all{i}[] = {{{json.dumps(values)[1:-1].replace('NaN', 'NAN')}}};")
        lines.append(f'rows = rows.Define("c{i}", [](ULong64_t row) {{ return all{i}[row]; }}, {{"rdfentry_"}});')
    arguments = ", ".join(f"c{i}" for i in range(len(case.features)))
    lines.append(f'rows = rows.Define("w", "met::ratio({arguments}) * met::scale * (1 + rdfentry_)");')
    lines.append('printf("%.17g", *rows.Sum<double>("w"));')
    expected = case.model.get_scale(case.kind) * case.expected @ np.arange(1, len(case) + 1)
    assert float(run_root_macro(tmp_path, lines)) == pytest.approx(expected, rel=1e-6)


def test_rdataframe_weights_jagged_columns_beside_columns_that_hide_the_namespace(tmp_path):
    case = get_varied_case("line")
    export_cpp(case.model, case.kind, tmp_path / "met.hpp")
    definitions = {
        **dict.fromkeys(("met", "ratio", "scale", "weight"), "1.f"),
        "Jet_x": "ROOT::RVecF(rdfentry_, 0.25f)",  # events with 0, 1 and 2 jets
        "Jet_y": "ROOT::RVecI(rdfentry_, -1)",
        "vectors": "met_weight(Jet_x, Jet_y)",
        "mixed": "met_weight(met, abs(Jet_y))",
        "factor": "met_weight(met, ratio)",
        "jet_factors": "met_variation_weights(Jet_x, Jet_y)",
        "top_down": 'jet_factors[met_variation_index("top_down")]',
        "factors": "met_variation_weights(met, ratio)",
    }
    lines = ["ROOT::RDF::RNode rows = ROOT::RDataFrame(3);"]
    lines += [f'rows = rows.Define("{name}", {json.dumps(code)});' for name, code in definitions.items()]
    lines += [
        "std::vector<std::string> names(met_variation_names.begin(), met_variation_names.end());",
        'rows = rows.Vary("factor", "ROOT::RVecD(factors.begin(), factors.end())", names, "met");',
        'auto sums = ROOT::RDF::Experimental::VariationsFor(rows.Sum<double>("factor"));',
        'for (auto name : {"vectors", "mixed", "top_down"}) printf("%.17g ", *rows.Sum<ROOT::RVecD>(name, 0.0));',
        'printf("%.17g %.17g", sums["nominal"], sums["met:generator"]);',
    ]
    printed = run_root_macro(tmp_path, lines)
    case = replace(case, rows={"x": [0.25, 1.0], "y": [-1.0, 1.0]})
    nominal, varied = case.model.predict(case.rows), compute_variation_weights(case, "auto")
    assert_printed_values(printed, 3 * np.r_[nominal, varied[0, 2], nominal[1], varied[1, 1]])
