"""The steps that all export formats have in common: checking the model, writing the file, and describing it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from steelyard._support.atomic import atomic_path
from steelyard.model.predict import RatioModel, compile_ratio
from steelyard.model.serialization import require_native_model

NORMALIZATIONS = {"scale": "auto", "source_scale": "source", "target_scale": "target"}
"""The value of `normalize` for each exported constant."""


@dataclass(frozen=True)
class Exported:
    """The result of `to_cpp`, `to_correctionlib` or `to_onnx`. Its `str` describes how to call the file.

    Attributes
    ----------
    path
        The file that was written.
    kind
        The kind of ratio in the file.
    constants
        A weight is prior * ratio * "scale", which is "source_scale", "target_scale" or 1 according to the fit's
        `normalize`. For training rows, the first two are also multiplied by "seen_scale".
    usage
        Lines that list the inputs, in order, and the other contents of the file.
    checked_with
        The evaluator that validated the file before it was written, or None.
    error
        The rms error of the log ratio divided by its standard deviation. It is 0 if the format is exact for the model.
    """

    path: Path
    kind: str
    constants: Mapping[str, float]
    usage: tuple[str, ...]
    checked_with: str | None = None
    error: float = 0.0

    @property
    def scale(self) -> float:
        """The constant in weight = prior * ratio * scale."""
        return self.constants["scale"]

    def __str__(self) -> str:
        validation = f", checked against {self.checked_with}" if self.checked_with else ""
        lines = [
            f"Wrote the {self.kind} ratio to {self.path}{validation}",
            *self.usage,
            f"weight = prior * ratio * {self.scale!r}",
        ]
        if self.scale != 1 and (in_sample_scale := self.constants["seen_scale"]) != 1:
            lines.append(f"for training rows, multiply by {in_sample_scale!r}")
        return "\n  ".join(lines)


class ExportPlan:
    """One kind of ratio of a model, checked for export to the format `format_name`."""

    def __init__(self, model: RatioModel, kind: str, format_name: str) -> None:
        require_native_model(model, f"exported to {format_name}")
        compile_ratio(model, kind)
        self.model = model
        self.kind = kind
        self.features = model.get_features(kind)
        self.spec = model.get_ratio_spec(kind)
        self.graph = model.build_graph(kind)
        self.constants = self.get_scales() | {"seen_scale": float(self.spec.seen_scale)}

    def get_scales(self, variation: str | None = None) -> dict[str, float]:
        """Return the constants that `NORMALIZATIONS` lists, of the nominal ratio or of `variation`."""
        return {name: float(self.model.get_scale(self.kind, mode, variation)) for name, mode in NORMALIZATIONS.items()}

    def describe_variations(self) -> list[str]:
        """Return usage lines that list the variations in order, and the priors that differ from the nominal one."""
        lines = [f"variations: {', '.join(self.model.variations)}"]
        for name, variation in self.model.variations.items():
            if variation.source_weight is not None:
                lines.append(f"the prior of {name} is {variation.source_weight}")
        return lines

    def write_file(
        self,
        path: str | os.PathLike[str],
        content: bytes,
        usage: Sequence[str],
        checked_with: str | None = None,
        error: float = 0.0,
    ) -> Exported:
        """Write `content` to `path` atomically. The other arguments are fields of the result."""
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(content)
        return Exported(Path(path), self.kind, self.constants, tuple(usage), checked_with, error)
