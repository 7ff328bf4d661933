"""A card's source and target as the library's inputs: datasets, or an exact target."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from steelyard._support import progress
from steelyard.apply.variation_priors import WeightChanges, define_priors
from steelyard.cards.card import load_settings
from steelyard.cards.settings import (
    ComparisonSettings,
    DatasetSettings,
    SampleSettings,
    SourceSettings,
    ValidationRegion,
)
from steelyard.data.sample import Sample
from steelyard.data.table import Table
from steelyard.data.targets import Margins, Totals
from steelyard.diagnostics.checks.spectators import find_spectator_samples
from steelyard.io.dataset import ConcatDataset, Dataset
from steelyard.io.margins import read_margins
from steelyard.reweighting.inputs import open_sample

_log = logging.getLogger("steelyard")


class RunInputs:
    """The samples of a card. The constructor finds the files, and reads no rows except those of an exact target."""

    def __init__(self, settings: ComparisonSettings) -> None:
        self.source = _open_datasets(settings.resolve_sample("source"))
        self.datasets_by_role = {"source": self.source}
        """By role, the samples that have rows."""
        self.exact_target: Any = None
        self._files = {"source": self.source}
        """By role, the samples and margins that are read from files."""
        target = settings.target
        if isinstance(target.margins, dict):
            self.exact_target = Margins(target.margins)
        elif target.margins:
            self._files["target"] = table = Dataset(target.margins, csv=settings.resolve_sample("target").csv)
            self.exact_target = read_margins(table)
        else:
            self._files["target"] = files = _open_datasets(settings.resolve_sample("target"))
            if target.histogram:
                self.exact_target = _read_histogram(files, target.histogram)
            elif target.count:
                self.exact_target = Totals(files, target.count, bin_position=target.bin_position)
            else:
                self.datasets_by_role["target"] = files

    @property
    def local_paths(self) -> list[Path]:
        """The local input files, which no output may replace."""
        return [path for datasets in self._files.values() for path in datasets.local_paths]

    def resolve_paths(self, settings: ComparisonSettings | ValidationRegion) -> None:
        """Replace the relative paths and the globs in the samples of `settings` by the files that they matched."""
        for role, datasets in self._files.items():
            sample_settings = getattr(settings, role)
            if getattr(sample_settings, "margins", None):
                sample_settings.margins = str(datasets.datasets[0].file_infos[0].location)
            elif sample_settings is not None:
                for entry, dataset in zip(sample_settings.dataset_entries, datasets.datasets, strict=True):
                    entry.files = dataset.file_infos.inputs
                    if dataset.friend_files:
                        entry.friend_files = [infos.inputs for infos in dataset.friend_files]

    def require_columns(self, columns: Sequence[str], spectators: Sequence[str]) -> None:
        """Raise `ValueError` unless every file of both samples has `columns`, and of at least one each spectator."""
        for datasets in self.datasets_by_role.values():
            datasets.require_columns([*columns, *filter(datasets.has_inputs, spectators)])
        target = self.datasets_by_role.get("target", self.source)
        find_spectator_samples(spectators, Table(self.source, "source"), Table(target, "target"))

    def read_samples(
        self,
        columns: Sequence[str],
        event_id: Sequence[str],
        weight_changes: Mapping[str, Mapping[str, WeightChanges]],
        subsample_size: int,
        n_jobs: int | None,
    ) -> tuple[Sample, Any]:
        """Read the source and the target. A large sample is subsampled, unless the target is exact.

        The same pass caches the column `PRIOR_COLUMN` of each variation in `weight_changes[role]`.
        """
        samples = []
        for role, datasets in self.datasets_by_role.items():
            with log_duration(f"Reading the {role}"):
                with_priors, prior_columns = define_priors(datasets, weight_changes[role])
                sample = open_sample(
                    with_priors,
                    None,
                    role,
                    [name for name in columns if datasets.has_inputs(name)],  # a spectator may be in one sample only
                    spectators=list(prior_columns.values()),
                    event_id=event_id,
                    load_all=self.exact_target is not None,
                    subsample_size=subsample_size,
                    n_jobs=n_jobs,
                )
            sample.table.dataset, sample.table.names = datasets, datasets.names  # the model stores their definitions
            unit = "objects" if datasets.objects else "rows"
            suffix = " sampled" if sample.population else ""
            _log.info(f"  {sample.table.n_rows:,} {unit}{suffix} from {_describe_datasets(datasets)}")
            samples.append(sample)
        return samples[0], samples[1] if self.exact_target is None else self.exact_target

    def get_datasets(self) -> tuple[ConcatDataset, Any]:
        """Return the source and the target without reading them, and log what they are."""
        for role, datasets in self.datasets_by_role.items():
            _log.info(f"The {role}: {_describe_datasets(datasets)}")
        return self.datasets_by_role["source"], self.datasets_by_role.get("target", self.exact_target)


def read_source(card: str | PathLike[str], cut: str | None = None) -> list[Dataset]:
    """Return the datasets of a card's source; no other key is required. `cut` replaces the card's top-level cut."""
    settings = load_settings(SourceSettings, card, {"cut": cut} if cut else {}, {})
    return list(_open_datasets(settings.source.inherit_from(settings)).datasets)


def _open_datasets(sample: SampleSettings) -> ConcatDataset:
    entries = sample.resolve_datasets()
    return ConcatDataset.concat_datasets(
        [Dataset(**{key: getattr(entry, key) for key in DatasetSettings.model_fields}) for entry in entries]
    )


@contextmanager
def log_duration(task: str) -> Iterator[None]:
    """Label the progress within the block as `task`, and log its duration."""
    start = time.monotonic()
    progress.report_progress(task, 0, 0)
    with progress.prefix_label(task):
        yield
    _log.info(f"{task}: {time.monotonic() - start:.1f} s")


def _describe_datasets(datasets: ConcatDataset) -> str:
    parts = [f"{len(datasets.paths):,} file{'s' * (len(datasets.paths) > 1)}"]
    if datasets.has_cut:
        parts.append(f"after the cut {datasets.cut}" if datasets.cut else "after their cuts")
    if len(datasets.datasets) > 1:
        signed_names = (
            f"{'-' if entry.subtract else '+'} {name}"
            for entry, name in zip(datasets.datasets, datasets.labels, strict=True)
        )
        parts.append(" ".join(signed_names).removeprefix("+ "))
    else:
        parts.append(f"weighted by {datasets.weight}" if datasets.weight else "unweighted")
    return ", ".join(parts)


def _read_histogram(files: ConcatDataset, name: str) -> Any:
    from steelyard.io.root import read_histogram  # it needs steelyard[root]

    info, *others = files.datasets[0].file_infos
    if others or info.suffix != ".root":
        raise ValueError(f"target.histogram needs one ROOT file, got {files!r}; hadd adds up several")
    return read_histogram(info, name)
