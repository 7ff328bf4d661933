"""Write the histograms of one process to a ROOT file that Combine reads, and that may hold other processes.

The title of a histogram is its process, and the title of its axis is its column. Later writes read both.
"""

import os
import posixpath
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steelyard._support.atomic import atomic_path
from steelyard.exceptions import SteelyardWarning
from steelyard.kernels.arrays import Float64Array


@dataclass(frozen=True, eq=False)
class TemplateAxis:
    """The bins of a template."""

    column: str
    """The column's name, or "" if the values were passed as an array."""
    edges: Float64Array
    categories: tuple[str, ...] | None
    is_inferred: bool
    """Whether the bins depend on the rows, so that another process may have other bins."""

    @property
    def finite_edges(self) -> Float64Array:
        """The edges, with each infinite bin given the mean width, since ROOT's axes must be finite."""
        finite = self.edges[np.isfinite(self.edges)].tolist() or [0.0]
        width = (finite[-1] - finite[0]) / (len(self.edges) - 1) or 1.0
        return self.edges.clip(finite[0] - width, finite[-1] + width)

    def warn_about_other_edges(self, other_edges: Float64Array) -> None:
        """Warn if inferred edges differ from those of another template of the column, which may be another region's."""
        if self.is_inferred and len(other_edges) == len(self.edges) and (other_edges != self.edges).any():
            warnings.warn(
                f"templates of {self.column or 'the column'!r} have bins from {self.edges[0]:g} to {self.edges[-1]:g} "
                f"and from {other_edges[0]:g} to {other_edges[-1]:g}, since a bin count spans the range of the rows; "
                "if they are processes of one region, pass the same edges as bins",
                SteelyardWarning,
                skip_file_prefixes=(str(Path(__file__).parent),),
            )


def write_shapes(
    path: str | os.PathLike[str],
    process: str,
    histograms: Mapping[str, Float64Array],
    squares: Float64Array,
    axis: TemplateAxis,
) -> None:
    """Replace the histograms of `process` by `histograms`, atomically. All other objects in the file are kept."""
    import uproot  # slow to import

    with atomic_path(path) as temporary_path:
        is_update = Path(path).exists() and Path(path).stat().st_size > 0
        stale_keys = _find_stale_keys(Path(path), process, histograms, axis) if is_update else []
        if is_update:
            shutil.copyfile(path, temporary_path)
        with (uproot.update if is_update else uproot.recreate)(temporary_path) as file:
            for directory, key in map(posixpath.split, stale_keys):
                del (file[directory] if directory else file)[key]  # uproot ignores `del` of a key that has a directory
            for name, sums in histograms.items():
                file[name] = _make_root_histogram(process, sums, squares, axis)


def _find_stale_keys(path: Path, process: str, names: Mapping[str, Float64Array], axis: TemplateAxis) -> list[str]:
    """Return the keys that `process` replaces. Raise `ValueError` if it conflicts with another process in the file."""
    import uproot

    with path.open("rb") as stream:
        if stream.read(4) != b"root":
            raise ValueError(f"cannot add process {process!r} to {path}: it exists and is not a ROOT file")
    stale_keys = []
    with uproot.open(path) as file:
        for key, class_name in file.classnames().items():
            name, title = key.rpartition(";")[0], file.key(key).fTitle
            is_histogram = class_name.startswith("TH1")
            is_variation = name.startswith(f"{process}_") and name.endswith(("Up", "Down"))
            if is_histogram and (name == process or (is_variation and title == process)):
                stale_keys.append(key)
            elif name in names:
                if not is_histogram or (title and name.startswith(f"{title}_")):
                    raise ValueError(f"process {process!r} would replace the {class_name} {name!r} ({title}) in {path}")
                stale_keys.append(key)
            elif is_histogram and name == title and posixpath.dirname(name) == posixpath.dirname(process):
                _check_same_bins(axis, file[key].axis(), f"process {name!r} in {path}")
    return stale_keys


def _check_same_bins(axis: TemplateAxis, other_axis: Any, other_description: str) -> None:
    """Combine adds the bins of processes by index, so compare `axis` with the ROOT axis of another process."""
    if other_axis.member("fTitle") != axis.column:
        return
    other_labels = other_axis.labels()
    if axis.categories is None or other_labels is None:
        axis.warn_about_other_edges(other_axis.edges())
    elif axis.is_inferred and other_labels != list(axis.categories):
        raise ValueError(
            f"the bins of {axis.column!r} are {list(axis.categories)}, but those of {other_description} are "
            f"{other_labels}: pass the templates to one call of share_variations, or give each "
            f"bins={sorted({*other_labels, *axis.categories})}, and write them to a new file"
        )


def _make_root_histogram(title: str, sums: Float64Array, squares: Float64Array, axis: TemplateAxis) -> Any:
    from uproot.writing.identify import to_TAxis, to_TH1x, to_THashList, to_TObjString

    labels = [to_TObjString(label) for label in axis.categories or ()]
    for bin_number, label in enumerate(labels, start=1):
        label.bases[0].members["@fUniqueID"] = bin_number  # ROOT finds the label of a bin by this number
    edges = axis.finite_edges
    label_list = to_THashList(labels) if labels else None
    root_axis = to_TAxis("xaxis", axis.column, len(sums), edges[0], edges[-1], edges, fLabels=label_list)
    centers = (edges[:-1] + edges[1:]) / 2
    moments = sums.sum(), squares.sum(), sums @ centers, sums @ centers**2
    return to_TH1x(None, title, np.pad(sums, 1), sums.sum(), *moments, np.pad(squares, 1), root_axis)
