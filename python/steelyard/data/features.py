"""Choose the feature columns of a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from steelyard.data.dataset_protocol import DATASET_WEIGHT_COLUMN
from steelyard.data.names import Name, inline_definitions, list_factors, list_inputs
from steelyard.data.sample import Names, Sample, Weight, list_weight_columns, to_names
from steelyard.data.table import Table
from steelyard.exceptions import Option, OptionError

MAX_FEATURES = 2_000


def choose_features(
    features: Names | None,
    source: Sample,
    target: Sample,
    *,
    argument: str = "features",
    excluded_names: Iterable[Name | None] = (),
    event_id: Sequence[Name] = (),
) -> tuple[Name, ...]:
    """Return `features`, validated against both samples, or by default the result of `list_default_features`.

    The default excludes `excluded_names` and the columns that `event_id` reads. Errors call the features `argument`.
    """
    if features is None:
        id_columns = [column for name in event_id for column in source.table.list_input_columns(name)]
        weights = [sample.weight_column or sample.weight for sample in (source, target)]
        features = list_default_features(source.table, target.table, weights, [*excluded_names, *id_columns], argument)
    names = to_names(features, argument)
    if len(names) > MAX_FEATURES:
        raise ValueError(f"{argument} must be at most {MAX_FEATURES} columns, got {len(names)}")
    for name in names:
        source.table.require_column(name)
        target.table.require_column(name)
    return names


def list_default_features(
    source: Table, target: Table, weights: Sequence[Weight], excluded_names: Iterable[Name | None], argument: str
) -> list[Name]:
    """Return the source's columns, except the two samples' `weights` and the names or expressions in `excluded_names`.

    A column that an expression only reads stays a feature if the target has it too, unless it is a factor of both
    samples' weights. Errors call the features `argument`.
    """
    source_usage = _find_column_usage(source, weights[:1])
    target_usage = _find_column_usage(target, weights[1:])
    other_usage = _find_column_usage(source, [name for name in excluded_names if isinstance(name, str)])
    source_only = {name for name in source_usage.read | other_usage.read if not target.has_column(name)}
    common_factors = source_usage.factors & target_usage.factors
    excluded = {
        *excluded_names,
        *source_usage.named,
        *target_usage.named,
        *other_usage.named,
        *source_only,
        *common_factors,
    }

    source_width, target_width = len(source.names), len(target.names)
    min_width, max_width = sorted([source_width, target_width])
    # Indices mean the same in two arrays if the only extra columns of the wider one are its weights.
    wider_usage = source_usage if source_width > target_width else target_usage
    if source.is_positional and target.is_positional and not wider_usage.named.issuperset(range(min_width, max_width)):
        raise ValueError(f"target must have {source_width} columns like source, got {target_width}")
    for name in (source_usage.named ^ target_usage.named).difference(excluded_names):
        if isinstance(name, int) and name < min_width:
            raise ValueError(
                f"column {name} equals the weights of one sample, but the other has it too, so it may be a "
                f"feature; list the columns to use in {argument}"
            )
    if not (features := [name for name in source.names if name not in excluded]):
        raise OptionError("source has no column left for ", Option(argument), f"; it has: {list(source.names)}")
    return features


@dataclass(frozen=True)
class _ColumnUsage:
    """The columns that weights or expressions use."""

    named: set[Name] = field(default_factory=set)
    """The columns that are passed by name, or that equal an array of weights."""
    factors: set[Name] = field(default_factory=set)
    read: set[Name] = field(default_factory=set)


def _find_column_usage(table: Table, weights: Sequence[Weight]) -> _ColumnUsage:
    pairs = [(table, weight) for weight in weights]
    if table.dataset is not None and any(
        isinstance(weight, str) and weight == DATASET_WEIGHT_COLUMN for weight in weights
    ):
        pairs = [(Table(dataset, table.role), dataset.weight) for dataset in table.dataset.datasets]
    usage = _ColumnUsage()
    for owner, weight in pairs:
        columns = list_weight_columns(owner, weight)
        usage.read.update(columns)
        if not isinstance(weight, str):
            usage.named.update(columns)
            continue
        if weight in owner.names or list_inputs(weight) == [weight]:
            usage.named.add(columns[0])  # in the file's spelling
        definitions = owner.dataset.define if owner.dataset else {}
        usage.factors.update(list_factors(weight), list_factors(inline_definitions(weight, definitions)))
    return usage
