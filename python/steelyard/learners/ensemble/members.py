"""The learners of one fit: their models for every fold, and their out-of-fold log ratios."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from steelyard._support.jobs import run_in_threads
from steelyard.kernels.arrays import FloatArray
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.blend import BASE_LEARNER, Blend, fit_blend
from steelyard.learners.ensemble.encoding import EncodedRows, RowIndices
from steelyard.learners.ensemble.rows import Fold


class Model(Protocol):
    """One learner's model for one fold. It predicts a log ratio."""

    @property
    def converged(self) -> bool: ...

    def compute_logits(self, encoded: EncodedRows, rows: RowIndices) -> FloatArray: ...


FoldFitter = Callable[[Fold], Model]


@dataclass(eq=False)
class Members:
    encoded: EncodedRows
    folds: list[Fold]
    n_jobs: int | None
    models: dict[str, list[Any]] = field(default_factory=dict)
    """For each learner, one model per fold fitted so far."""
    held_out: dict[str, FloatArray] = field(default_factory=dict)

    def fit_learners(self, work: Mapping[str, tuple[FoldFitter, Sequence[Fold]]]) -> None:
        """Fit each learner on its folds in parallel. The slowest learner should be last in `work`."""

        def fit_fold(fit: FoldFitter, fold: Fold) -> tuple[Model, FloatArray]:
            model = fit(fold)
            return model, model.compute_logits(self.encoded, fold.held)

        pairs = [(name, fold) for name, (_, folds) in work.items() for fold in folds]
        jobs = [partial(fit_fold, work[name][0], fold) for name, fold in reversed(pairs)]
        results = run_in_threads(jobs, n_jobs=self.n_jobs, label="learners" if jobs else None)
        for (name, fold), (model, values) in zip(pairs, reversed(results), strict=True):
            self.models.setdefault(name, []).append(model)
            self.held_out.setdefault(name, np.zeros(len(self.encoded.y), np.float32))[fold.held] = values

    def replace_models(self, name: str, models: Sequence[Model]) -> None:
        """Replace a learner's models by `models`, one per fold."""
        self.models[name].clear()
        self.fit_learners({name: (dict(zip(self.folds, models, strict=True)).__getitem__, self.folds)})

    def rename_learner(self, name: str, new_name: str) -> None:
        self.models[new_name], self.held_out[new_name] = self.models.pop(name), self.held_out.pop(name)

    def drop_learner(self, name: str) -> None:
        del self.models[name], self.held_out[name]

    def fit_blend_on_rows(self, rows: RowIndices | slice) -> Blend:
        values = {name: log_ratios[rows] for name, log_ratios in self.held_out.items()}
        return fit_blend(values, self.encoded.y[rows], self.encoded.weight[rows], self.encoded.offset[rows])

    def fit_pruned_blend(self) -> Blend:
        """Fit the blend by backward elimination. `BASE_LEARNER` can be dropped only if the shift is significant."""
        blend = self.fit_blend_on_rows(np.s_[: hyperparameters.BLEND_ROWS])
        sigmas = {name: abs(weight) / blend.errors[name] for name, weight in blend.weights.items()}
        is_significant = blend.sigmas >= hyperparameters.SIGNIFICANT_SIGMAS
        if not is_significant:
            sigmas.pop(BASE_LEARNER, None)
        if not sigmas or min(sigmas.values()) >= hyperparameters.MIN_SIGMAS[is_significant]:
            return blend
        self.drop_learner(min(sigmas, key=sigmas.__getitem__))
        return self.fit_pruned_blend()

    def compute_fold_logits(self, name: str, n_rows: int) -> FloatArray:
        """Compute a learner's (folds, rows) logits of the first `n_rows` encoded rows."""
        rows = np.arange(min(n_rows, len(self.encoded.y)), dtype=np.int32)
        jobs = [partial(model.compute_logits, self.encoded, rows) for model in self.models[name]]
        return np.array(run_in_threads(jobs, n_jobs=self.n_jobs))
