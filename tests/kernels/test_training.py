import platform
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.stats import kurtosis

from steelyard.kernels.training import N_UNITS, NetworkInputs, allocate_dense_inputs, tabulate_curves

N_ROWS, N_CODES = 80, 7
SCHEDULE = {"first_step": 0, "n_steps": 1, "batch_rows": 32, "rate": 0.01, "noise": 0, "prior_scale": 0, "floor": 1e-3}


@dataclass
class ReferenceNetwork:
    """Random rows, and the network of cpp/simd/train/network.hpp on them in float64."""

    dense: np.ndarray
    codes: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    offset: np.ndarray | None
    parameters: np.ndarray

    @classmethod
    def make_random(cls, rng, depth=2, n_inputs=5, n_tables=2):
        dense = allocate_dense_inputs(N_ROWS, n_inputs)
        dense[:, 0], dense[:, 1 : 1 + n_inputs] = 1, rng.normal(size=(N_ROWS, n_inputs))
        codes = rng.integers(N_CODES, size=(N_ROWS, n_tables), dtype=np.int32)
        y = rng.uniform(-1, 2, N_ROWS).clip(0, 1)
        parameters = rng.normal(0, 0.2, (dense.shape[1] + N_CODES + (depth - 1) * (N_UNITS + 1) + 2, N_UNITS))
        parameters[-1, :3] = 0.3, 0.6, -0.2
        per_row = np.float32([y, rng.lognormal(0, 0.5, N_ROWS), rng.normal(size=N_ROWS)])
        return cls(dense, codes, *per_row, parameters.astype(np.float32))

    @property
    def inputs(self):
        return NetworkInputs(self.dense, self.codes, N_CODES)

    def get_parameter_slices(self):
        n_dense = self.dense.shape[1]
        kinds = {"dense": np.s_[:n_dense], "cells": np.s_[n_dense : n_dense + N_CODES]}
        for first in range(n_dense + N_CODES, len(self.parameters) - 2, N_UNITS + 1):
            kinds |= {f"weights at {first}": np.s_[first : first + N_UNITS], f"biases at {first}": first + N_UNITS}
        return kinds | {
            "output": -2,
            "constant": (-1, 0),
            "link curvature": (-1, 1),
            "level": (-1, 2),
            "unused": np.s_[-1, 3:],
        }

    def compute_logits(self, parameters, rows):
        def apply_activation(z):
            return z * (1 + z / np.hypot(1, z)) / 2

        n_dense, parameters = self.dense.shape[1], parameters.astype(float)
        z = first = self.dense[rows] @ parameters[:n_dense] + parameters[n_dense + self.codes[rows]].sum(axis=1)
        for layer in parameters[n_dense + N_CODES : -2].reshape(-1, N_UNITS + 1, N_UNITS):
            z = apply_activation(z) @ layer[:-1] + layer[-1]
        constant, link_curvature, level = parameters[-1, :3]
        f = apply_activation(z) @ parameters[-2] + first[:, 0] + constant
        return level + f / np.hypot(1, link_curvature * f)

    def compute_loss(self, parameters, rows):
        logit = self.compute_logits(parameters, rows) + (0 if self.offset is None else self.offset[rows])
        losses = np.logaddexp(0, logit) - self.y[rows] * logit
        return losses.sum() if self.weight is None else losses @ self.weight[rows]

    def compute_gradient(self, rows):
        out = np.zeros_like(self.parameters)
        return self.inputs.add_gradient(self.parameters, rows, self.y, self.weight, self.offset, out), out

    def make_initial_state(self):
        return np.concatenate([[self.parameters], np.zeros((3, *self.parameters.shape), np.float32)])

    def advance_chain(self, state, precision=1, rows=range(N_ROWS), seed=0, **schedule):
        precision, rows = np.full(self.parameters.shape, precision, np.float32), np.array(rows, np.int32)
        per_row = self.y, self.weight, self.offset
        return self.inputs.advance_sampler(state, precision, rows, *per_row, seed=seed, **SCHEDULE | schedule)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize(("n_inputs", "n_tables"), [(0, 1), (7, 0), (20, 3)])
def test_logits_match_reference_for_any_row_count(isa, rng, depth, n_inputs, n_tables):
    network = ReferenceNetwork.make_random(rng, depth, n_inputs, n_tables)
    for count in (0, 1, 31, 32, 33, 70):
        rows = rng.integers(N_ROWS, size=count, dtype=np.int32)
        expected = network.compute_logits(network.parameters, rows)
        np.testing.assert_allclose(network.inputs.compute_logits(network.parameters, rows), expected, atol=1e-5)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize(("count", "is_unweighted"), [(1, False), (31, False), (32, True), (33, False), (70, False)])
def test_the_gradient_of_every_kind_of_parameter_matches_finite_differences(isa, rng, depth, count, is_unweighted):
    network = ReferenceNetwork.make_random(rng, depth, n_inputs=11)
    if is_unweighted:
        network.weight = network.offset = None
    rows = rng.integers(N_ROWS, size=count, dtype=np.int32)
    loss, gradient = network.compute_gradient(rows)
    assert loss == pytest.approx(network.compute_loss(network.parameters, rows), rel=1e-5)
    for kind, index in network.get_parameter_slices().items():
        step = np.zeros(gradient.shape)
        step[index] = 1e-6 * rng.normal(size=step[index].shape)
        above, below = (network.compute_loss(network.parameters + sign * step, rows) for sign in (1, -1))
        assert np.sum(gradient * step) == pytest.approx((above - below) / 2, rel=1e-4, abs=1e-10), kind


def test_saturated_logits_keep_their_loss_and_a_finite_gradient(isa, rng):
    network, rows = ReferenceNetwork.make_random(rng), np.arange(N_ROWS, dtype=np.int32)
    network.offset *= 200
    loss, gradient = network.compute_gradient(rows)
    assert loss == pytest.approx(network.compute_loss(network.parameters, rows), rel=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("batch_rows", [40, 200, 801])
def test_steps_without_noise_are_adam_on_batches_that_wrap_around(isa, rng, batch_rows):
    network, row_indices = ReferenceNetwork.make_random(rng), rng.permutation(N_ROWS).astype(np.int32)[:50]
    state, precision = network.make_initial_state(), rng.uniform(1, 5, network.parameters.shape)
    network.advance_chain(state, precision, row_indices, n_steps=3, batch_rows=batch_rows, prior_scale=0.01)
    momentum, squares, path = 0, [], []
    for batch in np.resize(row_indices, (3, batch_rows)):
        gradient = network.compute_gradient(batch)[1] / batch_rows + 0.01 * precision * network.parameters
        momentum, squares = 0.9 * momentum + 0.1 * gradient, [*squares, gradient**2]
        move = SCHEDULE["rate"] * momentum / np.sqrt(np.mean(squares, axis=0) + SCHEDULE["floor"] ** 2)
        network.parameters = np.float32(network.parameters - move)
        path.append(network.parameters)
    # A step's length uses the processor's estimate of 1 / sqrt, which has 12 bits on x86 and 8 on Arm.
    tolerance = 1e-5 if platform.machine() in ("x86_64", "AMD64") else 1.6e-4
    np.testing.assert_allclose(state[0], path[-1], atol=tolerance)
    np.testing.assert_allclose(state[3], np.mean(path, axis=0), atol=tolerance)


@pytest.mark.parametrize("batch_rows", [40, 200, 801])
def test_chain_is_bit_identical_for_any_thread_count(isa, rng, batch_rows):
    network, results = ReferenceNetwork.make_random(rng, depth=3), set()
    for n_threads in (1, 2, 7):
        state = network.make_initial_state()
        loss = network.advance_chain(state, n_steps=50, batch_rows=batch_rows, noise=0.1, n_threads=n_threads)
        results.add((loss, state.tobytes()))
    assert len(results) == 1


def test_chain_is_resumable_and_noise_depends_on_seed(isa, rng):
    network = ReferenceNetwork.make_random(rng)
    uninterrupted, resumed, other = (network.make_initial_state() for _ in range(3))
    network.advance_chain(uninterrupted, n_steps=5, noise=0.1)
    network.advance_chain(resumed, n_steps=2, noise=0.1)
    network.advance_chain(resumed, first_step=2, n_steps=3, noise=0.1)
    network.advance_chain(other, n_steps=5, noise=0.1, seed=123_456_789)
    np.testing.assert_array_equal(resumed[:3], uninterrupted[:3])
    assert abs(np.corrcoef(*((state[0] - network.parameters).ravel() for state in (uninterrupted, other)))[0, 1]) < 0.2


@pytest.mark.parametrize(("temperature", "precision"), [(1, 4), (0.3, 10)])
def test_without_data_the_chain_samples_the_tempered_prior(isa, rng, temperature, precision):
    network, n = ReferenceNetwork.make_random(rng, depth=3), 1000
    network.weight[:] = 0
    state = network.make_initial_state()
    schedule = {"rate": 0.04 / precision, "noise": np.sqrt(2 * temperature / n), "prior_scale": 1 / n, "floor": 10 / n}
    network.advance_chain(state, precision, n_steps=2000, batch_rows=1, **schedule)
    standardized = state[0].ravel() / np.sqrt(temperature / precision)
    assert standardized.var() == pytest.approx(1, abs=0.15)
    assert abs(standardized.mean()) < 0.1
    assert abs(kurtosis(standardized)) < 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: NetworkInputs(p.dense[1:], p.codes, N_CODES), "same rows"),
        (lambda p: NetworkInputs(p.dense[:, 1:], p.codes, N_CODES), "padded"),
        (lambda p: NetworkInputs(p.dense, p.codes + 1, N_CODES), "code is out of range"),
        (lambda p: NetworkInputs(p.dense, p.codes - 1, N_CODES), "code is out of range"),
        (lambda p: p.inputs.compute_logits(p.parameters[1:], np.int32([0])), "does not match"),
        (lambda p: p.inputs.compute_logits(p.parameters[:3], np.int32([0])), "does not match"),
        (lambda p: p.inputs.compute_logits(p.parameters[:, 1:], np.int32([0])), "rows of n_units"),
        (lambda p: p.inputs.compute_logits(p.parameters, np.int32([N_ROWS])), "row index is out of range"),
        (lambda p: p.compute_gradient(np.int32([-1])), "row index is out of range"),
        (
            lambda p: p.inputs.add_gradient(p.parameters, np.int32([0]), p.y, p.y[1:], None, p.make_initial_state()[0]),
            "entry per row",
        ),
        (
            lambda p: p.inputs.add_gradient(p.parameters, np.int32([0]), p.y, None, None, p.make_initial_state()),
            "entry per parameter",
        ),
        (lambda p: p.advance_chain(p.make_initial_state()[:3]), "state must hold"),
        (lambda p: p.advance_chain(p.make_initial_state(), rows=[N_ROWS]), "row index is out of range"),
        (lambda p: p.advance_chain(p.make_initial_state(), rows=[]), "rows and steps"),
        (lambda p: p.advance_chain(p.make_initial_state(), n_steps=0), "rows and steps"),
        (lambda p: p.advance_chain(p.make_initial_state(), batch_rows=0), "rows and steps"),
        (lambda p: p.advance_chain(p.make_initial_state(), first_step=-1), "rows and steps"),
    ],
)
def test_invalid_arrays_raise(rng, call, message):
    with pytest.raises(ValueError, match=message):
        call(ReferenceNetwork.make_random(rng))


def test_state_that_needs_conversion_raises(rng):
    network = ReferenceNetwork.make_random(rng)
    with pytest.raises(TypeError):
        network.advance_chain(network.make_initial_state().astype(float))


@pytest.mark.parametrize("n_rows", [0, 1, 33, 1500])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tabulated_curves_interpolate_and_are_flat_outside(isa, rng, n_rows, dtype):
    X = rng.normal(0, 2, (n_rows, 3)).astype(dtype)
    X[::5, 0], X[1::7, 2], X[2::7, 2] = np.nan, np.inf, -np.inf
    shapes = (2, 1), (0, 2), (2, 32), (1, 33), (0, 100)
    curves = [(column, np.sort(rng.normal(size=n)), rng.normal(size=n), rng.normal()) for column, n in shapes]
    expected = [
        np.where(np.isnan(X[:, c]), missing_value, np.interp(X[:, c], knots, values))
        for c, knots, values, missing_value in curves
    ]
    for columns in (X, list(X.T)):
        np.testing.assert_allclose(tabulate_curves(columns, curves), np.transpose(expected), atol=1e-6)


def test_out_of_range_curve_column_raises():
    with pytest.raises(ValueError, match="column"):
        tabulate_curves(np.zeros((4, 2)), [(2, np.zeros(1), np.zeros(1), 0.0)])
