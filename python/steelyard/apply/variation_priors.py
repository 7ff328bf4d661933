"""The priors of variations, as defined columns of the nominal datasets, so that one pass reads them all."""

from collections.abc import Mapping, Sequence
from typing import Any

from steelyard.data.names import inline_definitions, merge_definitions
from steelyard.io.dataset import ConcatDataset
from steelyard.model.predict import RatioModel

PRIOR_COLUMN = "prior of {}"

type WeightChanges = Sequence[Mapping[str, Any]]
"""For each dataset of a sample, the arguments that a variation replaces. They change weights, and no rows."""


def change_weights(sample: ConcatDataset, changes: WeightChanges) -> ConcatDataset:
    """Return `sample` with `changes` applied. A definition that they lack is kept."""
    datasets = []
    for dataset, options in zip(sample.datasets, changes, strict=True):
        define = merge_definitions(dataset.define, options.get("define", {}), dataset.has_column)
        datasets.append(dataset.replace_options(**{**options, "define": define}))
    return ConcatDataset.concat_datasets(datasets)


def define_priors(sample: ConcatDataset, changes: Mapping[str, WeightChanges]) -> tuple[ConcatDataset, dict[str, str]]:
    """Return `sample` with a column for the scaled weight of each variation in `changes`, and the columns' names."""
    if not changes:
        return sample, {}
    columns = {name: PRIOR_COLUMN.format(name) for name in changes}
    sample.require_columns([])  # reads the files' metadata and sums, which the varied samples then reuse
    varied_samples = {name: change_weights(sample, changes[name]) for name in changes}
    datasets = []
    for index, dataset in enumerate(sample.datasets):
        priors = {}
        for name, varied_sample in varied_samples.items():
            varied = varied_sample.datasets[index]
            priors[f"weight of {name}"] = inline_definitions(varied.weight or "1", varied.define)
            priors[columns[name]] = f"`weight of {name}` * {varied.weight_factor!r}"
        # The priors come first, so that they read the files' columns.
        datasets.append(dataset.replace_options(define={**priors, **dataset.define}))
    return ConcatDataset.concat_datasets(datasets), columns


def define_model_priors(
    model: RatioModel, sample: ConcatDataset, source_changes: Mapping[str, WeightChanges]
) -> tuple[ConcatDataset, dict[str, str | None]]:
    """Call `define_priors` for the variations of `model`. The column is None for one that has the nominal prior.

    `source_changes` take precedence over the source weights that `model` stores.
    """
    weights = model.choose_variation_priors(sample, None)
    changes: dict[str, WeightChanges] = {name: [{"weight": weights[name]}] * len(sample.datasets) for name in weights}
    changes |= {name: source_changes[name] for name in model.variations if name in source_changes}
    sample, columns = define_priors(sample, changes)
    return sample, {name: columns.get(name) for name in model.variations}
