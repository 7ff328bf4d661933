"""Conversion of a card and its overrides to settings, and of settings back to a card."""

import glob
import logging
from collections.abc import Callable, Mapping, Set
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from steelyard._support.redaction import redact_values
from steelyard.cards import icenet
from steelyard.cards.card_text import format_card, read_card
from steelyard.cards.names import format_name_hint, split_names
from steelyard.cards.settings import (
    ROLES,
    DatasetSettings,
    FitSettings,
    ReadSettings,
    ReportSettings,
    expand_sample_shorthand,
    validate_card,
)
from steelyard.data.csv_options import CsvOptions
from steelyard.io.dataset import Dataset
from steelyard.io.locations import FileInfos, find_files, is_url

_HEADER = "# The settings of this run. `steelyard fit card.yml -o DIR` repeats it.\n"
_SECTION_KEYS = (*ROLES, "csv", "report", "stage1", "stage2")
_PATH_KEYS = frozenset({"files", "friend_files", "datasets", "load"})
_MERGED_KEYS = ("define", "defaults", "report.labels", "report.units")
"""Mappings by column name, which an override updates instead of replacing."""
_KEY_BY_OPTION = {
    **{name: f"csv.{name}" for name in CsvOptions.model_fields},
    **{name: f"report.{name}" for name in ReportSettings.model_fields},
    "source": "source.files",
    "source_weight": "source.weight",
    "source_friend_files": "source.friend_files",
    "target": "target.files",
    "target_friend_files": "target.friend_files",
    "target_weight": "target.weight",
    "target_histogram": "target.histogram",
    "target_count": "target.count",
    "target_margins": "target.margins",
    "bin_position": "target.bin_position",
    "stage1": "stage1.load",
}
"""Any other option has the name of its key."""

_log = logging.getLogger("steelyard")


def options_to_overrides(options: Mapping[str, Any], assignments: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Convert keyword options to values by dotted card key, and update those with `assignments`.

    A mapping for a section sets only the keys that it has.
    """
    overrides: dict[str, Any] = {}
    for name, value in _to_builtin(options).items():
        if name in _SECTION_KEYS and isinstance(value, dict):
            overrides |= {f"{name}.{key}": item for key, item in value.items()}
        elif name in ROLES and "datasets" in expand_sample_shorthand(value or []):
            overrides[name] = value
        else:
            overrides[_KEY_BY_OPTION.get(name, name)] = value
    return {**overrides, **(assignments or {})}


def _load_card(path: Path) -> dict[str, Any]:
    """Read a card, and resolve its relative paths against its directory."""
    if not path.exists():
        raise ValueError(f"there is no card {path}\nIf that is a column, join the names by commas: a,b")
    card: dict[str, Any] = _to_builtin(read_card(path))  # the copy separates sections that a YAML alias shares
    resolve_paths = partial(_resolve_relative_paths, directory=path.parent)
    regions, variations = card.get("validation"), card.get("variations")
    for section in (card, *(regions.values() if isinstance(regions, dict) else ())):
        for key in (*ROLES, "stage1", "ratio_files"):
            if isinstance(section, dict) and key in section:
                section[key] = _map_paths(section[key], resolve_paths, _PATH_KEYS)
    for overrides in variations.values() if isinstance(variations, dict) else ():
        if isinstance(overrides, dict):
            _convert_override_paths(overrides, resolve_paths, _PATH_KEYS)
    return card


def resolve_override_paths(overrides: dict[str, Any]) -> None:
    """Make the paths in a variation's `overrides` absolute, and expand their globs. Friend files keep their pattern."""

    def expand_globs(paths: str | list[str]) -> str | list[str]:
        matches = find_files(paths).inputs
        return matches[0] if len(matches) == 1 else matches

    _convert_override_paths(overrides, expand_globs, _PATH_KEYS - {"friend_files"})
    _convert_override_paths(overrides, partial(_resolve_relative_paths, directory=Path.cwd()), _PATH_KEYS)


def _convert_override_paths(overrides: dict[str, Any], convert: Callable[[Any], Any], keys: Set[str]) -> None:
    for key, value in overrides.items():
        *parents, last = str(key).split(".")
        if key in ROLES:
            overrides[key] = _map_paths(value, convert, keys)
        elif parents and parents[0] in ROLES and parents[-1] not in ("define", "defaults", "margins"):
            overrides[key] = _map_paths({last: value}, convert, keys)[last]


def _map_paths(value: Any, convert: Callable[[Any], Any], keys: Set[str]) -> Any:
    """Apply `convert` to a path or a list of paths, or in a section to those under `keys`."""
    if isinstance(value, dict):
        return value | {
            key: _map_paths(item, convert, keys)
            for key, item in value.items()
            if key in keys or (key == "margins" and isinstance(item, str))
        }
    if isinstance(value, list) and not (value and all(isinstance(item, str) for item in value)):
        return [_map_paths(item, convert, keys) for item in value]
    return convert(value) if isinstance(value, str | list) else value


def _resolve_relative_paths(value: Any, directory: Path) -> Any:
    """Join a path, or each of a list of paths, to `directory`."""
    if isinstance(value, list):
        return [_resolve_relative_paths(item, directory) for item in value]
    if is_url(value):
        return value
    path = Path(value).expanduser()
    if (directory / path).exists():
        return str(directory / path)
    return str(glob.escape(str(directory)) / path)  # `path` may be a glob pattern, but `directory` is not


def load_settings[Settings: ReadSettings](
    schema: type[Settings], path: str | PathLike[str] | None, overrides: Mapping[str, Any], default_card: dict[str, Any]
) -> Settings:
    """Return the settings of the card at `path`, or else of `default_card`, with `overrides` applied.

    The card's keys that only a fit reads and `schema` lacks are ignored, so that one card serves every command.
    """
    card = _load_card(Path(path)) if path else default_card
    fit_only_keys = FitSettings.model_fields.keys() - schema.model_fields.keys()
    card = {key: value for key, value in card.items() if key not in fit_only_keys}
    return _validate_with_overrides(schema, card, overrides)


def resolve_settings(path: Path | None, overrides: Mapping[str, Any], stage1_path: Path) -> tuple[FitSettings, bool]:
    """Return a fit's settings, and whether the card itself sets `kind`. An icenet card's `load` reads `stage1_path`."""
    card = _load_card(path) if path else {}
    if icenet.is_icenet_card(card):
        z = overrides.get("z")
        card, messages = icenet.translate_card(card, stage1_path, split_names(z) if isinstance(z, str) else z)
        for message in messages:
            _log.warning(f"note: {message}")
    card_kind = card.get("kind")
    settings = _validate_with_overrides(FitSettings, card, overrides)
    return settings, card_kind is not None and card_kind == settings.kind


def apply_variation[Settings: ReadSettings](
    schema: type[Settings], settings: ReadSettings, overrides: Mapping[str, Any]
) -> Settings:
    """Return the part of `settings` that `schema` has, with `overrides` applied."""
    card = settings.model_dump(mode="json", include=schema.model_fields.keys() - {"variations"}, exclude_unset=True)
    return _validate_with_overrides(schema, card, overrides)


def write_card(settings: FitSettings, path: Path) -> None:
    """Write `settings` as a card, defaults included.

    Samples, regions and the report have only the keys that were set, since a default there would override the card's.
    """
    sections = settings.model_dump(mode="json", include={*ROLES, "report", "validation"}, exclude_unset=True)
    card = settings.model_dump(mode="json", exclude={"variations"}) | sections | {"variations": settings.variations}
    path.write_text(_HEADER + format_card(redact_values(card)), encoding="utf-8")


def _validate_with_overrides[Settings: ReadSettings](
    schema: type[Settings], card: dict[str, Any], overrides: Mapping[str, Any]
) -> Settings:
    """Set the dotted keys of `overrides` in `card`, and validate the result."""
    for key, value in overrides.items():
        _apply_override(card, key, _to_builtin(value))
    return validate_card(schema, card)


def _to_builtin(value: Any) -> Any:
    """Return a deep copy of `value` that has only the types that YAML loads."""
    if isinstance(value, Dataset):
        settings = DatasetSettings(files=value.file_infos.inputs, **_to_builtin(value.get_options()))
        return settings.model_dump(mode="json", exclude_defaults=True)
    if isinstance(value, FileInfos):
        return value.inputs
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return fspath(value) if isinstance(value, PathLike) else value


def _apply_override(card: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in `card`. A dataset is addressed by its name, as in source.DY.scale.

    Setting a shared `tree`, `csv`, `objects`, `weight` or `classifier` also removes that key from each sample, dataset
    or stage, where it would take precedence. An inner `cut` stays, since it applies in addition to the shared one.
    """
    path = key.split(".", 2 if key.startswith("variations.") else -1)  # a variation's own keys are dotted
    for role in ROLES:
        sample = expand_sample_shorthand(card.get(role))
        if not isinstance(sample, dict):
            continue
        card[role] = sample
        entries = sample["datasets"] if isinstance(sample.get("datasets"), list) else []
        datasets = [entry for entry in entries if isinstance(entry, dict)]
        match path:
            case ["tree" | "friend_tree" | "csv" | "objects", *_]:
                _remove_key([sample, *datasets], *path)
            case [first, "weight" | "friend_files" as name] if first == role:
                _remove_key(datasets, name)
            case [first, name, _, *_] if first == role and datasets and name not in ("csv", "define", "defaults"):
                names = [str(dataset.get("name")) for dataset in datasets]
                if name not in names:
                    raise ValueError(
                        f"cannot set {key}: the {role} has no dataset {name!r}{format_name_hint(name, names)}"
                    )
                for dataset in datasets:
                    if str(dataset.get("name")) == name:
                        _apply_override(dataset, ".".join(path[2:]), value)
                return
    if key == "classifier":
        for stage in (card.get("stage1"), card.get("stage2")):
            if isinstance(stage, dict) and stage.get("classifier") not in (None, value):
                del stage["classifier"]
                stage.pop("parameters", None)

    *parents, last = path
    section = card
    for name in parents:
        if section.get(name) is None:
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict):
            raise ValueError(f"cannot set {key}: {name} is not a mapping")
    if key in _MERGED_KEYS and isinstance(value, dict) and isinstance(section.get(last), dict):
        value = section[last] | value
    section[last] = value


def _remove_key(sections: list[Any], name: str, *inner_names: str) -> None:
    """Remove the key with the path `name`, `inner_names` from each of `sections` that has it."""
    for section in sections:
        if isinstance(section, dict) and name in section:
            if inner_names:
                _remove_key([section[name]], *inner_names)
            else:
                del section[name]
