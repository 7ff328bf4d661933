"""Read and write model files, which are data only, versioned and checksummed. docs/model-format.md describes them."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from steelyard._support.atomic import atomic_path
from steelyard.model.codec import Decoder, encode_json
from steelyard.model.nodes import External, Mapped, ModelNode, Sum
from steelyard.model.predict import RatioModel, compile_ratio
from steelyard.model.variations import check_variation_name

FORMAT = 3
_MAGIC = b"steelyard\r\n\x1a"
_PREFIX = struct.Struct("<12sIQQ")  # magic, format, header size, size of the arrays
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def save_model(model: RatioModel, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`. An existing file is replaced atomically."""
    require_native_model(model, "saved as data")
    model = replace(model, versions=model.versions or _get_package_versions())
    arrays = bytearray()
    header = json.dumps(encode_json(model, RatioModel, arrays), separators=(",", ":")).encode()
    head = _PREFIX.pack(_MAGIC, FORMAT, len(header), len(arrays)) + header
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines([head, arrays, _compute_checksum(head, arrays)])


def load_model(path: str | os.PathLike[str]) -> RatioModel:
    """Read and validate a model. No code from the file runs, and an invalid file raises `ValueError`."""
    with Path(path).open("rb") as file:
        prefix = file.read(_PREFIX.size)
        if not prefix or not _MAGIC.startswith(prefix[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a steelyard model file" + ("" if prefix else ": it is empty"))
        if len(prefix) < _PREFIX.size:
            raise ValueError(f"{path} is truncated: it has only {len(prefix)} bytes")
        _, file_format, header_size, arrays_size = _PREFIX.unpack(prefix)
        if file_format > FORMAT:
            raise ValueError(
                f"{path} has format {file_format}, which is newer than this steelyard reads ({FORMAT}); "
                "upgrade steelyard"
            )
        body = memoryview(file.read())
    end = header_size + arrays_size
    if len(body) < end + _CHECKSUM_SIZE:
        sizes = f"{_PREFIX.size + len(body):,} of {_PREFIX.size + end + _CHECKSUM_SIZE:,}"
        raise ValueError(f"{path} is truncated: it has {sizes} bytes")
    if _compute_checksum(prefix, body[:end]) != body[end:]:
        raise ValueError(f"{path} is corrupt: its checksum does not match")
    try:
        header = json.loads(bytes(body[:header_size]))
        _upgrade_header(header, file_format)
        model: RatioModel = Decoder(body[header_size:end]).decode_json(header, RatioModel, "model")
        _validate_model(model)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid model: {error}") from None
    return model


def require_native_model(model: RatioModel, purpose: str) -> None:
    """Raise `TypeError` if `model` has an `External` node, and so cannot be `purpose`, such as "saved as data"."""
    for stage, node in model.stages.items():
        for external in _find_externals(node):
            raise TypeError(
                f"stage {stage!r} uses {external.name}, which cannot be reduced to arrays and so cannot be "
                f"{purpose}; keep the reweighter with pickle instead, or fit one of RatioClassifier, "
                "HistogramClassifier, HistGradientBoostingClassifier, MLPClassifier, LogisticRegression, "
                "XGBClassifier or LGBMClassifier"
            )


def _find_externals(node: ModelNode) -> Iterator[External]:
    """Yield the `External` nodes below `node`. No learner puts one in a `ComputedInput`."""
    match node:
        case External():
            yield node
        case Sum(children):
            for child in children:
                yield from _find_externals(child)
        case Mapped(_, child):
            yield from _find_externals(child)


def _upgrade_header(header: Any, file_format: int) -> None:
    """Upgrade `header` to the current format, in place. The decoder validates the result.

    A field that an older format lacks has a default with that format's meaning.
    """
    try:
        if file_format == 1:
            header["notes"] = _convert_settings(header.pop("settings", {}))
        if file_format <= 2:  # no result depends on these digests of the training source
            header.pop("fingerprints", None)
            header.get("notes", {}).pop("source_files", None)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"its header of format {file_format} cannot be read: {error}") from None


def _convert_settings(settings: Any) -> dict[str, Any]:
    """Convert the free-form settings of format 1, which named a tempered kind KIND@TEMPERATURE, to a record."""
    capped = settings.get("capped", {})
    card = settings.get("command_line", {})
    return {
        **{key: settings[key] for key in ("parameters", "classifiers", "warnings") if key in settings},
        "type": "Notes",
        "target_weighted": bool(settings.get("target_weighted")),
        "capped": {kind: {"type": "Capped", **statistics} for kind, statistics in capped.items()},
        "variants": {kind: kind.partition("@")[0] for kind in capped if "@" in kind},
        "card": {"type": "CardNotes", **card, "stage1": card.get("stage1") or {}},
    }


def _validate_model(model: RatioModel) -> None:
    names = model.schema.names
    if not names or len(set(names)) < len(names) or not 0 <= model.n_z <= len(names):
        raise ValueError("it must have features, with distinct names, and n_z must not exceed their number")
    if not model.ratio_specs:
        raise ValueError("it has no kind of ratio")
    if any(hashes.ndim != 1 or (hashes[1:] < hashes[:-1]).any() for hashes in model.training_hashes.values()):
        raise ValueError("its training_hashes must be sorted vectors")
    for name, variation in model.variations.items():
        check_variation_name(name)
        changed_stages = {*variation.alternative.terms, *variation.alternative.refits}
        if unknown := changed_stages.union(*(shift.stages for shift in model.shifts)) - model.stages.keys():
            raise ValueError(f"the variation {name!r} changes the stages {sorted(unknown)}, which the model lacks")
    for kind in model.ratio_specs:
        variations = [None, *model.variations]
        for spec in (model.get_ratio_spec(kind, name) for name in variations):
            scales = spec.source_scale, spec.target_scale, spec.seen_scale, spec.unseen_scale, spec.event_scale
            if not (spec.factors and all(map(math.isfinite, scales))):
                raise ValueError(f"the {kind} ratio must have factors and finite scales")
        compile_ratio(model, kind, variations=variations if model.variations else ())
        if model.replicas:
            compile_ratio(model, kind, replicas=True)


def _compute_checksum(head: bytes, tail: bytearray | memoryview) -> bytes:
    digest = hashlib.sha256(head)
    digest.update(tail)
    return digest.digest()


@cache
def _get_package_versions() -> dict[str, str]:
    versions = {}
    for package in ("steelyard", "numpy", "scikit-learn", "xgboost", "xgboost-cpu", "lightgbm"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
