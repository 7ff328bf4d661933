"""A card's variations: the overrides of each are applied to the card, and the resulting samples are compared."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from steelyard.apply.variation_priors import PRIOR_COLUMN, WeightChanges, change_weights
from steelyard.cards.card import apply_variation, load_settings, resolve_override_paths
from steelyard.cards.inputs import RunInputs
from steelyard.cards.settings import ROLES, ComparisonSettings, FitSettings, SampleSettings, SourceSettings
from steelyard.data.names import inline_definitions, list_inputs, validate_definitions
from steelyard.data.sample import Sample, read_sample
from steelyard.exceptions import OptionError
from steelyard.io.dataset import ConcatDataset
from steelyard.reweighting.varied_samples import Variation, check_variations

_WEIGHT_KEYS = ("weight", "scale", "sum_of_weights", "subtract")


class _SampleKey(NamedTuple):
    """The settings that determine a sample, by dataset. Definitions are inlined, so an unused one has no effect."""

    rows: list[Any]
    weights: list[Any]


class VariationInputs:
    """The samples of a card's variations that differ from `inputs`, in `columns` or in weight.

    The constructor finds the files, checks their columns, and gives the overrides in `settings` absolute paths.
    """

    def __init__(self, settings: FitSettings, inputs: RunInputs, columns: Sequence[str]) -> None:
        self.weight_changes: dict[str, dict[str, WeightChanges]] = {role: {} for role in ROLES}
        """By role, the variations that have the nominal rows and other weights."""
        self.local_paths: list[Path] = []
        self._nominal_datasets = inputs.datasets_by_role
        self._variations: dict[str, Variation] = {}
        for name, overrides in settings.variations.items():
            with _add_name_to_errors(name):
                resolve_override_paths(overrides)
                _require_effect(settings, overrides, columns)
                self._variations[name] = self._open_variation(name, settings, columns)
        check_variations(self._variations)

    def build_variations(self, samples: Sequence[Any]) -> dict[str, Variation]:
        """Return the argument `variations` of a fit on `samples`, which `RunInputs.read_samples` has read.

        A change of weights reuses the rows of a sample in memory. Any other sample is read by the fit.
        """
        variations = dict(self._variations)
        for role, sample in zip(ROLES, samples, strict=True):
            for name in self.weight_changes[role] if isinstance(sample, Sample) and not sample.population else ():
                with _add_name_to_errors(name):
                    weight = read_sample(sample.table, sample.table.get_numbers(PRIOR_COLUMN.format(name)), role).weight
                expression = _find_weight_expression(self._nominal_datasets[role], getattr(variations[name], role))
                varied_sample = replace(sample, weight=weight, weight_column=expression)
                variations[name] = replace(variations[name], **{role: varied_sample})
        return variations

    def _open_variation(self, name: str, settings: FitSettings, columns: Sequence[str]) -> Variation:
        varied_settings = apply_variation(ComparisonSettings, settings, settings.variations[name])
        _require_own_friend_files(settings, varied_settings)
        varied_inputs = RunInputs(varied_settings)
        self.local_paths += varied_inputs.local_paths
        samples = {}
        for role in ROLES:
            nominal, varied = settings.resolve_sample(role), varied_settings.resolve_sample(role)
            if _compute_sample_key(nominal, columns) == _compute_sample_key(varied, columns):
                continue
            if role not in varied_inputs.datasets_by_role:
                samples[role] = varied_inputs.exact_target
                continue
            if changes := _find_weight_changes(nominal, varied, columns):
                self.weight_changes[role][name] = changes
                samples[role] = change_weights(self._nominal_datasets[role], changes)  # reuses the files' metadata
            else:
                samples[role] = varied_inputs.datasets_by_role[role]
            samples[role].require_columns(columns)
        return Variation(**samples)


def read_source_changes(card: str | PathLike[str], features: Sequence[str]) -> dict[str, WeightChanges]:
    """Return `VariationInputs.weight_changes["source"]` of a card, which needs no target. No sample is opened."""
    settings = load_settings(SourceSettings, card, {}, {})
    nominal = settings.source.inherit_from(settings)
    source_changes = {}
    for name, overrides in settings.variations.items():
        source_overrides = {key: value for key, value in overrides.items() if key.partition(".")[0] != "target"}
        with _add_name_to_errors(name):
            varied = apply_variation(SourceSettings, settings, source_overrides)
            if changes := _find_weight_changes(nominal, varied.source.inherit_from(varied), features):
                source_changes[name] = changes
    return source_changes


def list_variation_weights(settings: FitSettings) -> list[str]:
    """Return the weight expression of each dataset of each variation."""
    weights = []
    for name, overrides in settings.variations.items():
        with _add_name_to_errors(name):
            varied = apply_variation(ComparisonSettings, settings, overrides)
            for dataset in (dataset for role in ROLES for dataset in varied.resolve_sample(role).resolve_datasets()):
                weights.append(inline_definitions(dataset.weight or "1", validate_definitions(dataset.define)))
    return list(dict.fromkeys(weights))


def _require_own_friend_files(nominal: ComparisonSettings, varied: ComparisonSettings) -> None:
    """Raise `ValueError` if other files would be paired with the nominal friends, whose pattern has been expanded."""
    for role in ROLES:
        for old, new in zip(
            getattr(nominal, role).dataset_entries, getattr(varied, role).dataset_entries, strict=False
        ):
            if new.files != old.files and new.friend_files == old.friend_files != []:
                raise ValueError(
                    f"the files of {new.name or f'the {role}'} change, so its friend_files must be set too"
                )


def _require_effect(settings: FitSettings, overrides: Mapping[str, Any], columns: Sequence[str]) -> None:
    """Raise `ValueError` if the samples are the same without one of `overrides`, or without all of them."""

    def compute_keys(omitted_keys: Sequence[str]) -> list[_SampleKey]:
        remaining = {key: value for key, value in overrides.items() if key not in omitted_keys}
        varied = apply_variation(ComparisonSettings, settings, remaining)
        return [_compute_sample_key(varied.resolve_sample(role), columns) for role in ROLES]

    sample_keys = compute_keys([])
    for omitted_keys in (list(overrides), *([key] for key in overrides)):
        has_effect = True
        with suppress(ValueError):  # the remaining overrides are invalid on their own
            has_effect = compute_keys(omitted_keys) != sample_keys
        if not has_effect:
            raise ValueError(f"setting {' and '.join(omitted_keys)} changes no row, feature or weight of the samples")


def _compute_sample_key(sample: SampleSettings, columns: Sequence[str]) -> _SampleKey:
    key = _SampleKey([], [])
    for dataset in sample.resolve_datasets():
        definitions = validate_definitions(dataset.define)
        options = dataset.model_dump(mode="json", exclude={"name", "batch_size", "define"}, exclude_defaults=True)
        options["weight"] = dataset.weight or "1"
        for name in ("cut", "objects", "count", "weight", "sum_of_weights"):
            if isinstance(options.get(name), str):
                options[name] = inline_definitions(options[name], definitions)
        key.weights.append([options.pop(name, None) for name in _WEIGHT_KEYS])
        key.rows.append([options, *(inline_definitions(column, definitions) for column in columns)])
    return key


def _find_weight_changes(nominal: SampleSettings, varied: SampleSettings, columns: Sequence[str]) -> WeightChanges:
    """Return the changes from `nominal` to `varied`. They are empty unless those differ in their weights alone."""
    nominal_key, varied_key = _compute_sample_key(nominal, columns), _compute_sample_key(varied, columns)
    if varied_key == nominal_key or varied_key.rows != nominal_key.rows:
        return []
    changes = []
    for old, new in zip(nominal.resolve_datasets(), varied.resolve_datasets(), strict=True):
        change = {key: getattr(new, key) for key in _WEIGHT_KEYS if getattr(new, key) != getattr(old, key)}
        changes.append(change if new.define == old.define else change | {"define": validate_definitions(new.define)})
    return changes


def _find_weight_expression(nominal: ConcatDataset, varied: ConcatDataset) -> str | None:
    """Return the expression that gives the weight of `varied` under the definitions of `nominal`, if there is one."""
    expressions = set()
    for old, new in zip(nominal.datasets, varied.datasets, strict=True):
        expression = new.weight or "1"
        if new.define != old.define:
            expression = inline_definitions(expression, new.define)
            if not old.define.keys().isdisjoint(list_inputs(expression)):
                return None
        expressions.add(expression)
    return expressions.pop() if len(expressions) == 1 and (varied.declares_weight or nominal.declares_weight) else None


@contextmanager
def _add_name_to_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        parts = error.args if isinstance(error, OptionError) else [str(error)]
        raise OptionError(f"variations.{name}: ", *parts) from error
