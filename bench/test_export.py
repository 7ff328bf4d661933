"""Exported models, called one event at a time as an experiment's framework does."""

import ctypes
import shutil
import subprocess
import time
from functools import cache, partial

import correctionlib
import numpy as np
import onnxruntime
import pytest
import uproot
from xgboost.libpath import find_lib_path

import steelyard as sy
from bench.machine import measure_best_time
from bench.test_model import XGBOOST, fit_classifier, sample_test_rows

COMPILER = shutil.which("g++") or shutil.which("clang++")
pytestmark = pytest.mark.skipif(not COMPILER, reason="needs g++ or clang++")

N_EVENTS = 2_000
Z, X = ("npv", "njets", "eta_1"), ("pt_1", "pt_2", "m_vis", "pt_met", "mt_1", "iso_1")
FIVE_FEATURES = ("npv", "njets"), ("pt_1", "pt_2", "pt_met")  # z and x of docs/cards/drell-yan.yml
HEADER_LOOP = """
#include "model.hpp"
extern "C" void loop(const double* row, int n_rows, int width, double* out) {
  for (int i = 0; i < n_rows; ++i, row += width) out[i] = model::ratio(ARGUMENTS);
}
"""
# XGBoost's fastest call on one row: in place, with one thread, reusing the proxy matrix and the JSON strings.
XGBOOST_LOOP = """
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>
extern "C" {
int XGProxyDMatrixCreate(void**);
int XGDMatrixFree(void*);
int XGBoosterPredictFromDense(void*, const char*, const char*, void*, const uint64_t**, uint64_t*, const float**);
void loop(const double* row, int n_rows, int width, double* out) {
  std::vector<float> event(width);
  const std::string array = R"({"data":[)" + std::to_string(uintptr_t(event.data())) + R"(,true],"shape":[1,)" +
                            std::to_string(width) + R"(],"typestr":"<f4","version":3})";
  const char* config = R"({"type":1,"training":false,"iteration_begin":0,"iteration_end":0,"strict_shape":false,)"
                       R"("missing":NaN})";
  void *booster = (void*)BOOSTER, *proxy;
  XGProxyDMatrixCreate(&proxy);
  for (int i = 0; i < n_rows; ++i, row += width) {
    std::copy(row, row + width, event.begin());
    const uint64_t* shape;
    uint64_t n_axes;
    const float* margin;
    const int failed = XGBoosterPredictFromDense(booster, array.c_str(), config, proxy, &shape, &n_axes, &margin);
    out[i] = failed ? NAN : std::exp(*margin);
  }
  XGDMatrixFree(proxy);
}
}
"""


def compile_loop(source, code, *libraries):
    """Compile `code` without processor-specific flags. Return a wrapper of its `loop`, and the compile time."""
    source.write_text(code)
    library, start = source.with_suffix(".so"), time.perf_counter()
    subprocess.run([COMPILER, "-std=c++17", "-O2", "-shared", "-fPIC", source, *libraries, "-o", library], check=True)
    seconds, loop = time.perf_counter() - start, ctypes.CDLL(str(library)).loop

    def compute_ratios(rows):
        out = np.empty(len(rows))
        loop(rows.ctypes, *rows.shape, out.ctypes)
        return out

    return compute_ratios, seconds


def compile_header(reweighter, kind, directory):
    reweighter.to_cpp(directory / "model.hpp", kind=kind)
    arguments = ", ".join(f"row[{column}]" for column in range(len(reweighter.model_.get_features(kind))))
    return compile_loop(directory / "steelyard.cpp", HEADER_LOOP.replace("ARGUMENTS", arguments))


@cache
def fit_cms_mutau(shared_directory, z=Z, x=X):
    """Return the fitted default two-stage model, and a sample of simulated events."""

    def read_events(pattern):
        files = sorted((shared_directory / "data" / "cms-mutau").glob(pattern))
        return uproot.concatenate(dict.fromkeys(files, "Events"), [*z, *x, "weight"], library="np")

    source, target = read_events("[!R]*.root"), read_events("Run*.root")
    reweighter = sy.ConditionalReweighter(z=list(z), x=list(x)).fit(source, target, source_weight="weight")
    rows = np.column_stack([source[name] for name in z + x]).astype(np.float64)
    return reweighter, np.random.default_rng(0).permutation(rows)[:N_EVENTS]


def test_the_header_of_a_default_model(time_call, record_metric, shared_directory, tmp_path):
    reweighter, rows = fit_cms_mutau(shared_directory)
    header, _ = compile_header(reweighter, "conditional", tmp_path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(reweighter.to_onnx(tmp_path / "m.onnx", kind="conditional").path, options)

    def run_onnx(rows):
        return np.concatenate([session.run(["ratio"], {"features": row[None]})[0] for row in rows])

    work = "The header, one event at a time: the default two-stage model of cms-mutau"
    run = partial(time_call, work, min_speedup=20, rounds=2, n_rows=N_EVENTS)
    actual, expected = run("steelyard", partial(header, rows)), run("onnxruntime", partial(run_onnx, rows))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    record_metric(
        "That header: microseconds an event",
        1e6 * measure_best_time(partial(header, rows), 10)[1] / N_EVENTS,
        max_value=10,
    )


def test_the_header_of_a_users_trees(compare_timings, record_metric, tmp_path):
    (classifier, reweighter), rows = (
        fit_classifier(XGBOOST),
        np.ascontiguousarray(sample_test_rows(N_EVENTS), np.float64),
    )
    header, seconds = compile_header(reweighter, "joint", tmp_path)
    booster = classifier.get_booster().copy()
    booster.set_param("nthread", 1)
    code = XGBOOST_LOOP.replace("BOOSTER", str(booster.handle.value))
    xgboost_call, _ = compile_loop(tmp_path / "baseline.cpp", code, find_lib_path()[0])
    calls = {"steelyard": partial(header, rows), "XGBoost's C call": partial(xgboost_call, rows)}
    np.testing.assert_allclose(
        *compare_timings(f"The header, one event at a time: {XGBOOST}", N_EVENTS, calls, min_speedup=2), 2e-5
    )
    record_metric("That header: seconds to compile with -O2", seconds, max_value=10)


def measure_correction(reweighter, rows, path, **options):
    """Return the error on `rows` and the stated one, in % of the log ratio's spread, and the microseconds an event."""
    exported = reweighter.to_correctionlib(path, kind="conditional", **options)
    correction = correctionlib.CorrectionSet.from_file(str(path))["ratio"]
    ratios, seconds = measure_best_time(partial(correction.evaluate, *rows.T), 2)
    expected = reweighter.log_ratio(dict(zip(reweighter.model_.schema.names, rows.T, strict=True)), kind="conditional")
    error = np.sqrt(np.mean((np.log(ratios) - expected) ** 2)) / expected.std()
    return 100 * error, 100 * exported.error, 1e6 * seconds / len(rows)


def test_default_models_in_correctionlib(record_metric, shared_directory, tmp_path):
    for feature_count, features, max_error in (("five", FIVE_FEATURES, 0.05), ("nine", (), 0.1)):
        fitted = fit_cms_mutau(shared_directory, *features)
        network_time = None  # of the first version, which is the goal of the second
        for version in ("2.9", "2.6"):
            options = {"max_error": max_error, "reader_version": version}
            error, stated_error, microseconds = measure_correction(*fitted, path := tmp_path / "m.json", **options)
            prefix = f"The default two-stage model of cms-mutau, {feature_count} features, for correctionlib {version}"
            description = f"{prefix}: rms error in % of the log ratio's spread (the file states {stated_error:.2g})"
            record_metric(description, error, max_value=100 * max_error)
            record_metric(f"{prefix}: microseconds an event", microseconds, max_value=network_time)
            record_metric(f"{prefix}: MB", path.stat().st_size / 1e6, detail=True)
            network_time = network_time or microseconds
