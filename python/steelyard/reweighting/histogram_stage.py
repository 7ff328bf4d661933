"""A histogram stage whose bins are filled from every row. Only its edges come from the subsample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.population import SampleBatch
from steelyard.data.sample import Sample
from steelyard.kernels.arrays import Float64Array
from steelyard.learners.histogram import HistogramBinning
from steelyard.learners.preprocessing import TrainingSet
from steelyard.learners.protocol import ClassificationData, CrossFit
from steelyard.model.graph import combine_logits, evaluate_logits
from steelyard.model.nodes import RatioSpec
from steelyard.reweighting.training_record import BatchScorer


def refill_histogram_stage(
    stage: CrossFit,
    binning: HistogramBinning,
    training_set: TrainingSet,
    samples: Sequence[Sample],
    scorer: BatchScorer,
    source_spec: RatioSpec | None,
    source_ratio: Float64Array | None,
) -> CrossFit:
    """Return `stage` with the same bins, filled from the populations of the source and the target in `samples`.

    `source_spec` defines a ratio that multiplies the source's weights. `source_ratio` is its value at the sampled rows.
    """
    data = training_set.data
    weights = [sample.get_input_weights()[sample.nonzero_rows] for sample in samples]
    units = [1 / np.abs(weight).mean() for weight in weights]  # prevents overflow; each class is normalized later
    source_factor = units[0] * (1.0 if source_ratio is None else source_ratio)
    counts = binning.count_batch(
        replace(data, weight=np.concatenate([weights[0] * source_factor, weights[1] * units[1]]))
    )
    for label, (sample, spec) in enumerate(zip(samples, (source_spec, None), strict=True)):
        counts = sample.add_unsampled_sums(counts, partial(_count_batch, binning, scorer, spec, label, units[label]))
    part, by_fold = binning.build_parts(counts, len(data.features))
    source_rows = np.s_[: training_set.n_source]
    columns = [*data.X[source_rows].T, data.fold[source_rows].astype(float)]
    return replace(
        stage,
        part=part,
        held_out=evaluate_logits(by_fold, columns, n_jobs=training_set.n_jobs),
        out_of_fold_part=by_fold,
    )


def _count_batch(
    binning: HistogramBinning, scorer: BatchScorer, spec: RatioSpec | None, label: int, unit: float, batch: SampleBatch
) -> Any:
    batch = scorer.schema.encode_sample(batch)
    weight = batch.get_weights() * unit
    if spec:
        weight *= combine_logits(spec, scorer.compute_logits(batch)[0])
    rows = np.flatnonzero(weight)
    fold = batch.assign_folds(scorer.event_id, scorer.n_folds)[rows].astype(np.uint8)
    X = np.array([column[rows] for column in batch.columns]).T
    y = np.full(len(rows), label, np.float32)
    return binning.count_batch(ClassificationData(X, y, weight[rows], fold, scorer.n_folds, scorer.schema.features))
