"""Regressions under covariate shift. Each draws labelled source rows, unlabelled target rows and a target test set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from bench.reference.problems import Array


@dataclass(frozen=True)
class ShiftProblem:
    X: Array
    y: Array
    X_target: Array
    X_test: Array
    y_test: Array

    def compute_test_error(self, model) -> float:
        return float(np.mean((model.predict(self.X_test) - self.y_test) ** 2))


def _make_simulator(
    source: Callable, target: Callable, mean: Callable, noise: float
) -> Callable[[Generator, int], ShiftProblem]:
    def sample_problem(rng: Generator, n: int) -> ShiftProblem:
        X, X_target, X_test = source(rng, n), target(rng, n), target(rng, 2000)
        return ShiftProblem(X, rng.normal(mean(X), noise), X_target, X_test, rng.normal(mean(X_test), noise))

    return sample_problem


def _make_normal_sampler(mean, width=1.0) -> Callable[[Generator, int], Array]:
    return lambda rng, n: rng.normal(mean, width, (n, len(mean)))


def _compute_nonlinear_mean(X: Array) -> Array:
    return X[:, 0] ** 2 + np.sin(X[:, 1]) + X[:, 0] * X[:, -1] / 2


def _sample_two_clusters(rng: Generator, n: int) -> Array:
    return rng.normal(np.where(rng.random((n, 1)) < 0.8, [1, 0.5], [-1.5, -1]), 0.4)


SIMULATED = {
    "no shift": _make_simulator(
        _make_normal_sampler([0] * 8), _make_normal_sampler([0] * 8), _compute_nonlinear_mean, 0.5
    ),
    "straight": _make_simulator(
        _make_normal_sampler([0] * 5), _make_normal_sampler([0.5] * 5), lambda X: X.sum(axis=1), 0.5
    ),
    "moved": _make_simulator(
        _make_normal_sampler([0] * 4), _make_normal_sampler([0.8, 0.5, 0, 0]), _compute_nonlinear_mean, 0.5
    ),
    "narrowed": _make_simulator(
        _make_normal_sampler([0] * 3), _make_normal_sampler([0] * 3, [0.4, 0.6, 1]), _compute_nonlinear_mean, 0.5
    ),
    "sparse": _make_simulator(
        _make_normal_sampler([0] * 15),
        _make_normal_sampler([1] + [0] * 14, [0.6] + [1] * 14),
        _compute_nonlinear_mean,
        0.5,
    ),
    "clumps": _make_simulator(_make_normal_sampler([0, 0], 1.2), _sample_two_clusters, _compute_nonlinear_mean, 0.5),
    "skewed": _make_simulator(
        lambda rng, n: rng.lognormal(0, 0.8, (n, 3)),
        lambda rng, n: rng.lognormal([0.6, -0.4, 0], 0.5, (n, 3)),
        lambda X: np.log(X).sum(axis=1),
        0.3,
    ),
}


@cache
def _read_airfoil(data: Path) -> Array:
    rows = np.loadtxt(data / "airfoil/airfoil.txt")
    rows[:, [0, 4]] = np.log(rows[:, [0, 4]])
    return rows


def sample_airfoil(data: Path, rng: Generator, n: int) -> ShiftProblem:
    """The target is drawn from the rows outside the source in proportion to exp(x5 - x1) (Tibshirani et al. 2019)."""
    source, rest = np.split(rng.permutation(_read_airfoil(data)), [n])
    odds = np.exp(rest[:, 4] - rest[:, 0])
    target, test = np.split(rng.choice(rest, n + 2000, p=odds / odds.sum()), [n])
    return ShiftProblem(source[:, :-1], source[:, -1], target[:, :-1], test[:, :-1], test[:, -1])


@cache
def _read_abalone(data: Path) -> tuple[Array, Array]:
    fields = np.loadtxt(data / "abalone/abalone.data", str, delimiter=",")
    return fields[fields[:, 0] != "I", 1:].astype(float), fields[fields[:, 0] == "I", 1:].astype(float)


def sample_abalone(data: Path, rng: Generator, n: int) -> ShiftProblem:
    """Adults are the source. Infants are the target: at most half unlabelled, and the others for the test."""
    adults, infants = map(rng.permutation, _read_abalone(data))
    target, test = np.split(infants, [min(n, len(infants) // 2)])
    return ShiftProblem(adults[:n, :-1], adults[:n, -1], target[:, :-1], test[:, :-1], test[:, -1])
