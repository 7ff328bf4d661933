"""Export one kind of ratio, with its systematics, as a correctionlib file. See docs/deployment.md.

`forms.py` translates what the reader's version can represent, and `approximation.py` fits tables to the rest.
"""

import gzip
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.exceptions import Option, OptionError
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.correctionlib.approximation import Approximator
from steelyard.model.export.correctionlib.distillation import MIN_SCALE, compute_rms
from steelyard.model.export.correctionlib.forms import NETWORK_VERSION, OLDEST_VERSION, Form, Translator, Version
from steelyard.model.export.correctionlib.nodes import (
    EVALUATOR,
    MIN_LOG_RATIO,
    SYSTEMATIC_INPUT,
    Content,
    Correction,
    load_evaluators,
    make_correction,
    make_string_lookup,
    require_version,
    serialize_corrections,
)
from steelyard.model.export.correctionlib.sampling import RowSampler, decode_column
from steelyard.model.export.correctionlib.systematics import (
    NOMINAL,
    STATISTICAL_SIGNS,
    compute_log_ratios,
    list_systematics,
)
from steelyard.model.export.correctionlib.table_sum import UNCHANGED
from steelyard.model.export.plan import Exported, ExportPlan
from steelyard.model.export.validation import ExportValidator
from steelyard.model.predict import RatioModel

_EXACT_TOLERANCE = 1e-5  # of the log ratio; not 0, because the core sums leaves in fixed point
_MAX_SHIFT_ERROR = 0.25  # of a variation, relative to its size, unless `max_error` is larger
_NOMINAL_ROWS = 2_000  # they determine an rms error to a few percent
_SYSTEMATIC_ROWS = 300  # fewer, since there may be many systematics, and up as a formula is 100 times slower


def export_correctionlib(
    model: RatioModel,
    kind: str,
    path: str | os.PathLike[str],
    *,
    name: str = "ratio",
    reader_version: str | None = None,
    max_error: float = 0.05,
) -> Exported:
    """Write the corrections NAME and NAME_systematics, and for binned stages also NAME_up and NAME_down.

    The file is written only if correctionlib reproduces the model: exactly, or to within `max_error`. If `path` ends in
    .gz, the file is compressed. The options are those of `Reweighter.to_correctionlib`.
    """
    if not (isinstance(name, str) and name.isprintable() and name.strip()):
        raise OptionError(Option("name"), f" must be a printable string that is not blank, got {name!r}")
    if not (isinstance(max_error, Real) and 0 <= max_error < 1):
        raise OptionError(Option("max_error"), f" must be a fraction from 0 to below 1, got {max_error!r}")
    plan = ExportPlan(model, kind, "correctionlib")
    builder = _FileBuilder(plan, _parse_version(reader_version), max_error)
    form = builder.forms[NOMINAL]
    version = "{}.{}".format(*max(form.version for form in builder.forms.values()))
    require_version(version, f"this model takes the form of a {form.name}")
    corrections = builder.build_corrections(name)
    errors = builder.measure_errors(corrections[1])  # it holds the nodes of the others
    _require_accuracy(model, errors, max_error, form)

    error = errors.pop(NOMINAL, 0.0)
    accuracy = f"an exact {form.name}"
    if not form.is_exact:
        accuracy = f"a {form.name} with rms error {error:.3%} of the log ratio's standard deviation"
    accuracy += f", for correctionlib {version} or later"
    systematics = ", ".join(
        f"{key} (error {errors[key]:.1%} of its shift)" if key in errors else key for key in builder.systematics
    )
    description = (
        "The {} ratio, written by steelyard as {}. A weight is prior * ratio * {scale!r}. "
        "For the source's yield the constant is {source_scale!r}, and for the target's {target_scale!r}. "
        "For training rows, multiply either by {seen_scale!r}."
    ).format(kind, accuracy, **plan.constants)
    for correction in corrections[2:]:
        correction["description"] = "The ratio, shifted by its statistical error in all bins. Its constant is the same."
    corrections[0]["description"] = description
    corrections[1]["description"] = (
        f"The ratio for each systematic: {systematics}. up and down are the statistical error. "
        f"For all of them, a weight is prior * ratio * {plan.constants['scale']!r}."
    )
    content = serialize_corrections(corrections, description=description).encode()
    if Path(path).suffix.lower() == ".gz":
        content = gzip.compress(content, 6, mtime=0)
    usage = (
        f"corrections: {', '.join(correction['name'] for correction in corrections)}",
        f"inputs: {', '.join(str(feature.name) for feature in plan.features)}",
        f"{name}_systematics first takes one of: {systematics}",
        f"it is {accuracy}",
    )
    return plan.write_file(path, content, usage, EVALUATOR, error)


def _parse_version(reader_version: str | None) -> Version:
    if reader_version is None:
        return NETWORK_VERSION
    match = re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", str(reader_version))
    if not match or (version := (int(match[1]), int(match[2]))) < OLDEST_VERSION:
        expected = "a version of correctionlib from {}.{} on, such as '2.6.4'".format(*OLDEST_VERSION)
        raise OptionError(Option("reader_version"), f" must be {expected}, got {reader_version!r}")
    return version


def _require_accuracy(model: RatioModel, errors: Mapping[str, float], max_error: float, form: Form) -> None:
    limits = {NOMINAL: max_error} | dict.fromkeys(model.variations, max(max_error, _MAX_SHIFT_ERROR))
    for systematic, limit in limits.items():
        if not (error := errors.get(systematic, 0.0)) <= limit:
            subject = f"as a {form.name}, the rms error would be {error:.2%} of the log ratio's standard deviation"
            if systematic != NOMINAL:
                subject = f"the rms error of the variation {systematic!r} would be {error:.2%} of its shift"
            raise OptionError(
                f"correctionlib cannot represent this model: {subject}, and the limit is {100 * limit:g}%, so nothing "
                "was written; raise ",
                Option("max_error"),
                ", or export a C++ header or ONNX",
            )


class _FileBuilder:
    """The systematics of a model as correctionlib's nodes.

    Attributes
    ----------
    forms
        The systematics that have a form of their own. The nominal ratio always has one.
    systematics
        Those and the others, which are the nominal ratio times a distilled factor.
    """

    def __init__(self, plan: ExportPlan, reader_version: Version, max_error: float) -> None:
        self._plan = plan
        self._translator = translator = Translator(plan, reader_version)
        self._sampler = RowSampler(plan.model, translator.features, translator.breakpoints)
        self._approximator = approximator = Approximator(plan, translator, self._sampler, max_error)
        self._additions: dict[str, Content] = {}
        self.forms = translator.translate_systematics()
        self.systematics = list_systematics(plan.model)
        remaining = [name for name in self.systematics if name not in self.forms]
        if remaining and translator.numeric_count < 2:  # a sum of tables needs two numeric inputs
            self.forms |= approximator.build_fine_tables(remaining)
            if not self.forms.keys() >= {NOMINAL, *plan.model.variations}:
                raise ValueError(
                    "correctionlib cannot represent this model: it has too many combinations of categories for a "
                    "table, and too few numeric features for a sum of tables; export a C++ header or ONNX"
                )
            self.systematics = [name for name in self.systematics if name in self.forms]
        elif remaining:
            if NOMINAL in remaining:
                self.forms[NOMINAL] = approximator.distill_nominal()
                remaining.remove(NOMINAL)
            self._additions = approximator.distill_shifts(remaining) if remaining else {}

    def build_corrections(self, name: str) -> list[Correction]:
        """Return NAME, NAME_systematics, and if the model is binned NAME_up and NAME_down."""
        features = self._translator.features
        corrections = [
            make_correction(name, features, self.forms[NOMINAL].build_content),
            make_correction(f"{name}_systematics", features, self._build_selection, has_systematic=True),
        ]
        if "up" in self.systematics and (self._translator.has_histogram_replicas or self._is_exact("up")):
            for key in STATISTICAL_SIGNS:
                corrections.append(make_correction(f"{name}_{key}", features, partial(self._build_systematic, key)))
        return corrections

    def measure_errors(self, correction: Correction) -> dict[str, float]:
        """Evaluate NAME_systematics in correctionlib, and raise an error unless its exact forms match the model.

        Returns
        -------
        dict
            The rms error of each inexact systematic. That of the nominal log ratio is relative to its standard
            deviation. That of another is the error of its shift from the nominal one, relative to the rms shift.
        """
        evaluate_rows = partial(_evaluate_rows, load_evaluators([correction])[correction["name"]].evaluate)
        validator = ExportValidator(self._plan)
        boundary_inputs = list(validator.inputs.values())
        exact_names = list(filter(self._is_exact, self.systematics))
        log_ratios = compute_log_ratios(self._plan.model, self._plan.kind, validator.columns, exact_names)
        for name in exact_names:
            rows = slice(None if name == NOMINAL else _SYSTEMATIC_ROWS)
            actual, expected = evaluate_rows(name, [column[rows] for column in boundary_inputs]), log_ratios[name][rows]
            is_close = np.isclose(actual, expected, rtol=_EXACT_TOLERANCE, atol=_EXACT_TOLERANCE)
            validator.require_match(EVALUATOR, is_close, actual, expected)

        errors = {}
        if not self._is_exact(NOMINAL):
            if self.forms[NOMINAL].name == "network":  # it is translated, so its errors are largest at the boundaries
                inputs, expected = boundary_inputs, log_ratios[NOMINAL]
            else:
                inputs, log_ratios = self._sample_inputs(_NOMINAL_ROWS, [])
                expected = log_ratios[NOMINAL]
            std = max(np.std(expected[expected > MIN_LOG_RATIO]), MIN_SCALE)
            errors[NOMINAL] = float(compute_rms(evaluate_rows(NOMINAL, inputs) - expected) / std)
        if inexact_names := [name for name in self.systematics[1:] if not self._is_exact(name)]:
            inputs, log_ratios = self._sample_inputs(_SYSTEMATIC_ROWS, inexact_names)
            nominal = evaluate_rows(NOMINAL, inputs)
            for name in inexact_names:
                actual = evaluate_rows(name, inputs) - nominal
                expected = log_ratios[name] - log_ratios[NOMINAL]
                errors[name] = compute_rms(actual - expected) / max(compute_rms(expected), MIN_SCALE)
        return errors

    def _sample_inputs(
        self, row_count: int, systematics: Sequence[str]
    ) -> tuple[list[NDArray[Any]], dict[str, Float64Array]]:
        """Return the arguments of new rows, and their log ratios in the model."""
        columns = self._sampler.sample_rows(row_count)
        inputs = list(map(decode_column, self._translator.features, columns, strict=False))
        return inputs, compute_log_ratios(self._plan.model, self._plan.kind, columns, systematics)

    def _is_exact(self, systematic: str) -> bool:
        return systematic in self.forms and self.forms[systematic].is_exact

    def _build_systematic(self, systematic: str, formulas: list[Content]) -> Content:
        if systematic in self.forms:
            return self.forms[systematic].build_content(formulas)
        nominal = self.forms[NOMINAL].build_content(formulas)
        return self._approximator.writer.build_product(nominal, self._additions[systematic])

    def _build_selection(self, formulas: list[Content]) -> Content:
        """Return the node that selects a systematic. All distilled factors share one copy of the nominal ratio."""
        contents = {name: form.build_content(formulas) for name, form in self.forms.items()}
        if not self._additions:
            return make_string_lookup(SYSTEMATIC_INPUT, contents)
        writer = self._approximator.writer
        addition = make_string_lookup(SYSTEMATIC_INPUT, {NOMINAL: writer.build_addition(UNCHANGED)} | self._additions)
        product = writer.build_product(contents.pop(NOMINAL), addition)
        return make_string_lookup(SYSTEMATIC_INPUT, contents) | {"default": product} if contents else product


def _evaluate_rows(evaluate: Callable[..., float], systematic: str, inputs: Sequence[NDArray[Any]]) -> Float64Array:
    """Return the log of a correction for each row. It is called per row, since it takes no arrays of strings."""
    columns = (["" if value is None else value for value in column.tolist()] for column in inputs)
    ratios = list(starmap(partial(evaluate, systematic), zip(*columns, strict=True)))
    return np.log(np.maximum(ratios, np.exp(MIN_LOG_RATIO)))
