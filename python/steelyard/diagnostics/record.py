"""The provenance section of a report: the samples, their cuts and weights, and the settings."""

from collections.abc import Mapping
from importlib.metadata import version

from steelyard.data.names import Name
from steelyard.data.sample import Sample
from steelyard.diagnostics.formatting import format_name
from steelyard.io.dataset import ConcatDataset

_MAX_LISTED_FILES = 12  # per dataset


def make_record(
    source: Sample, target: Sample | str, roles: Mapping[Name, str], extra_entries: Mapping[str, str]
) -> dict[str, str]:
    """Return the record's text by heading. `target` is a description if the target has no rows."""
    record = _describe_sample("Source", source)
    record |= {"Target": target} if isinstance(target, str) else _describe_sample("Target", target)
    headings = {"z": "z", "x": "x" if "z" in roles.values() else "Features", "spectator": "Spectators"}
    for role, heading in headings.items():
        if names := [format_name(name) for name in roles if roles[name] == role]:
            record[heading] = ", ".join(names)
    return {**record, **extra_entries, "Version": f"steelyard {version('steelyard')}"}


def format_settings(values: Mapping[str, object]) -> str:
    """Format the values other than None as keyword arguments."""
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)


def _describe_sample(role: str, sample: Sample) -> dict[str, str]:
    weighting = "unweighted" if sample.weight is None else f"weighted by {sample.weight_column or 'an array'}"
    rows = f"{sample.table.n_rows:,} rows"
    chain = sample.table.dataset
    if not isinstance(chain, ConcatDataset):
        return {role: f"{rows} in memory, {weighting}"}

    uses_dataset_weight = sample.weight_column is not None and sample.weight_column == chain.weight
    entries = {role: rows if uses_dataset_weight else f"{rows}, {weighting}"}
    for label, dataset in zip(chain.labels, chain.datasets, strict=True):
        files = ", ".join(map(str, dataset.paths[:_MAX_LISTED_FILES]))
        if len(dataset.paths) > _MAX_LISTED_FILES:
            files += f" and {len(dataset.paths) - _MAX_LISTED_FILES:,} more"
        options = {
            "tree": dataset.tree,
            "friend files": ", ".join(map(str, dataset.friend_files)),
            "friend tree": dataset.friend_files and dataset.friend_tree,
            "cut": dataset.cut or "none",
            "weight": uses_dataset_weight and dataset.weight,
            "scale": dataset.scale != 1 and dataset.scale,
            "sum of weights": dataset.sum_of_weights,
            "objects": dataset.objects,
            "defined": ", ".join(f"{name} = {value}" for name, value in dataset.define.items()),
        }
        parts = [files, *(f"{key}: {value}" for key, value in options.items() if value)]
        if dataset.subtract:
            parts.append("subtracted")
        entries[f"{role}: {label}" if len(chain.datasets) > 1 else f"{role} files"] = "; ".join(parts)
    return entries
