"""Select the export format from the suffix of the output path."""

import os
from collections.abc import Callable
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from steelyard.exceptions import Option, OptionError
from steelyard.model.export.plan import Exported
from steelyard.model.predict import RatioModel, inline_feature_definitions

_SUFFIXES = {"cpp": (".hpp", ".h", ".hh", ".hxx"), "correctionlib": (".json", ".json.gz"), "onnx": (".onnx",)}


def export_model(
    model: RatioModel, path: str | os.PathLike[str], *, kind: str | None = None, **options: Any
) -> Exported:
    """Write one kind of ratio as a C++ header, a correctionlib file or an ONNX graph, with that format's `options`."""
    for format_name, suffixes in _SUFFIXES.items():
        if Path(path).name.lower().endswith(suffixes):
            # The import is deferred, because the formats have optional dependencies.
            module = import_module(f"{__package__}.{format_name}")
            export: Callable[..., Exported] = getattr(module, f"export_{format_name}")
            for option in options.keys() - signature(export).parameters:
                raise OptionError(Option(option, options[option]), f" does not apply to a {suffixes[0]} file")
            return export(inline_feature_definitions(model), model.choose_kind(kind), path, **options)
    raise ValueError(
        f"cannot tell the format of {path}: end its name in .hpp for a C++ header, "
        "in .json or .json.gz for correctionlib, or in .onnx"
    )
