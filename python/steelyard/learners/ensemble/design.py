"""A network's inputs: a subset of the dense inputs, all cell tables, and optionally two derived features."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from steelyard._support.jobs import run_in_threads
from steelyard.kernels.arrays import Float32Array, Float64Array
from steelyard.kernels.training import NetworkInputs, allocate_dense_inputs
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble import logistic
from steelyard.learners.ensemble.columns import sum_curves
from steelyard.learners.ensemble.encoding import EncodedRows, RowIndices
from steelyard.model.nodes import ComputedInput, Curve, Mapped, ModelNode, NodeInput, Quadratic

BLOCK_ROWS = 4096  # their inputs stay in cache


@dataclass(frozen=True, eq=False)
class NetworkDesign:
    encoded: EncodedRows
    chosen: NDArray[np.intp]
    """Sorted indices of the dense inputs used, starting with the constant."""
    base_model: logistic.Logistic | None = None
    """If set, the last two inputs are its logit and the Euclidean norm of the whitened scores.

    Both are quadratic in many inputs, which a small network would need most of its units to represent.
    """

    @classmethod
    def from_all_inputs(cls, encoded: EncodedRows) -> NetworkDesign:
        return cls(encoded, np.arange(encoded.encoding.n_dense))

    @classmethod
    def from_main_inputs(cls, encoded: EncodedRows, base_model: logistic.Logistic | None) -> NetworkDesign:
        """Build a design without the linear and cosine features."""
        encoding = encoded.encoding
        return cls(encoded, np.r_[: 1 + encoding.n_main, 1 + len(encoding.curves) : encoding.n_dense], base_model)

    @property
    def n_dense(self) -> int:
        return len(self.chosen) + (2 if self.base_model else 0)

    @property
    def cosine_indices(self) -> NDArray[np.intp]:
        """The indices of the cosine features among this design's inputs."""
        encoding = self.encoded.encoding
        return np.flatnonzero((self.chosen > encoding.n_low_order) & (self.chosen <= len(encoding.curves)))

    @cached_property
    def cell_starts(self) -> NDArray[np.intp]:
        """The first parameter row of each cell table, followed by that of the hidden layers."""
        return self.encoded.encoding.cell_starts + int(allocate_dense_inputs(0, self.n_dense - 1).shape[1])

    def build_inputs(self, rows: RowIndices | None = None, n_jobs: int | None = None) -> NetworkInputs:
        """Build the kernel's inputs for `rows`, or for all rows if it is None."""
        dense, cells = self.encoded.dense, self.encoded.cells
        if rows is not None:
            dense, cells = dense.take(rows, axis=0), cells.take(rows, axis=0)
        if self.base_model or len(self.chosen) < self.encoded.encoding.n_dense:
            all_inputs, dense = dense, allocate_dense_inputs(len(dense), self.n_dense - 1)
            blocks = [np.s_[first : first + BLOCK_ROWS] for first in range(0, len(dense), BLOCK_ROWS)]
            jobs = [partial(self._fill_block, dense[block], all_inputs[block], cells[block]) for block in blocks]
            run_in_threads(jobs, n_jobs=n_jobs)
        return NetworkInputs(dense, cells, int(self.encoded.encoding.cell_starts[-1]))

    def _fill_block(self, dense: Float32Array, all_inputs: Float32Array, cells: NDArray[np.int32]) -> None:
        encoding, n_chosen = self.encoded.encoding, len(self.chosen)
        dense[:, :n_chosen] = all_inputs.take(self.chosen, axis=1)
        if self.base_model:
            scores = all_inputs[:, 1 : 1 + encoding.n_main]
            radius = np.sqrt(np.einsum("ij,ij->i", scores, scores)).clip(max=self._radii[-1])
            dense[:, n_chosen] = self.base_model.evaluate_inputs(encoding, all_inputs, cells) * self._base_logit_scale
            dense[:, n_chosen + 1] = radius - np.sqrt(encoding.n_main)

    @cached_property
    def _radii(self) -> Float64Array:
        """The knots of the deployed square root. The distance is clipped at the last."""
        return np.linspace(0, 1, hyperparameters.KNOTS) ** 1.5 * float(3 * np.sqrt(self.encoded.encoding.n_main) + 4)

    @cached_property
    def _base_logit_scale(self) -> float:
        assert self.base_model
        subsample = np.arange(min(BLOCK_ROWS, len(self.encoded.y)), dtype=np.int32)
        return 1 / max(
            float(self.base_model.compute_logits(self.encoded, subsample).std()), hyperparameters.MIN_BASE_LOGIT_STD
        )

    def deploy_inputs(self, weights: Float32Array) -> tuple[list[NodeInput], Float64Array]:
        """Return the inputs as nodes on the raw columns, and `weights` transformed to the constant and those nodes."""
        encoding, n_chosen = self.encoded.encoding, len(self.chosen)
        all_weights = np.zeros((encoding.n_dense, weights.shape[1]))
        all_weights[self.chosen] = weights[:n_chosen]
        inputs = [encoding.inputs[index - 1] for index in self.chosen[1:]]
        unwhitened = encoding.unwhiten_weights(all_weights)[self.chosen]
        if not self.base_model:
            return inputs, unwhitened
        inputs += [
            ComputedInput(logistic.deploy_models([self.base_model], encoding)),
            ComputedInput(self._build_radius()),
        ]
        return inputs, np.vstack([unwhitened, weights[n_chosen] * self._base_logit_scale, weights[n_chosen + 1]])

    def _build_radius(self) -> ModelNode:
        encoding, n_main = self.encoded.encoding, self.encoded.encoding.n_main
        whitening = encoding.whitening[: 1 + n_main, 1 : 1 + n_main]
        form = whitening @ whitening.T  # of (1, main curves)
        square = Mapped(encoding.inputs[:n_main], Quadratic(form[1:, 1:], 2 * form[0, 1:]))
        root = Curve(0, self._radii**2 - form[0, 0], self._radii - np.sqrt(n_main), 0.0)
        return Mapped((ComputedInput(square),), sum_curves([root], np.array([0.0, 1.0])))
