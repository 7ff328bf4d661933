"""The ratios of a fitted model on a report's source: out of fold for training rows, and deployed for all others."""

from collections.abc import Collection, Sequence

import numpy as np

from steelyard.data.names import Name
from steelyard.data.sample import Sample, find_event_rows
from steelyard.data.sampling import RowSelection
from steelyard.diagnostics.checks.event_weights import EventFactors
from steelyard.diagnostics.formatting import format_list, quote_name
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.model.event_weights import choose_model_event_rule
from steelyard.model.graph import combine_logits
from steelyard.model.predict import RatioModel, compute_deployed_logits, evaluate_ratios, evaluate_replicas
from steelyard.reweighting.training_record import (
    TrainingRecord,
    compute_checksum,
    contains_sketched_rows,
    find_rows,
    hash_sample_rows,
    matches_sketch,
)


class ModelEvaluation:
    """A model on two encoded samples, and the relation of those samples to its training rows.

    Attributes
    ----------
    model, nominal_model
        The evaluated model, and the fitted one. They differ if a `variation` is evaluated.
    basis
        "out-of-fold", "in-sample" or "new rows", as in `Measurements`.
    record
        The training record if the source holds any of its rows, or else None.
    is_training_source, is_training_target
        Whether each sample consists of exactly the fit's rows, in any order.
    has_training_checksums
        Whether both samples also have the fit's row order and weights, so that its preprocessing applies to them.
    is_new_row
        With a `record`, a mask of the source rows that it does not hold.
    training_variance
        As in `ReportInput`.
    deployed_logits, logits
        By stage, the deployed model's logits, and the same with the out-of-fold logits of training rows. A
        variation's change of the deployed logits is added to those.
    """

    def __init__(
        self,
        model: RatioModel,
        record: TrainingRecord | None,
        source: Sample,
        target: Sample | None,
        variation: str | None,
        n_jobs: int | None,
    ) -> None:
        self.nominal_model, self.variation = model, variation
        model = model if variation is None else model.select_variation(variation)
        self.model, self.source, self.target, self.n_jobs = model, source, target, n_jobs
        provenance = model.metadata.provenance
        source_keys = hash_sample_rows(source)
        self._record_rows: RowSelection = slice(None)
        self.is_new_row = np.zeros(len(source_keys), bool)
        has_training_rows = record is not None and np.array_equal(record.get_row_hashes(), source_keys)
        self.is_training_source = has_training_rows
        if provenance and not has_training_rows:
            self.is_training_source = matches_sketch(provenance.source, source_keys)
            if record is None:
                has_training_rows = contains_sketched_rows(provenance.source, source_keys)
            elif (rows := find_rows(provenance.source, record.get_row_hashes(), source_keys)) is not None:
                has_training_rows, self._record_rows, self.is_new_row = True, rows, rows < 0
        self.record = record if has_training_rows else None
        self.basis = "out-of-fold" if self.record else "in-sample" if has_training_rows else "new rows"

        self.is_training_target, self.training_variance = self.is_training_source, 0.0
        self.has_training_checksums = False
        if provenance and provenance.target and target:
            target_keys = hash_sample_rows(target)
            self.is_training_target = matches_sketch(provenance.target, target_keys)
            if self.record and self.is_training_source and self.is_training_target:
                checksums = compute_checksum(source, source_keys), compute_checksum(target, target_keys)
                self.has_training_checksums = checksums == self.record.checksums
            if not has_training_rows and not contains_sketched_rows(provenance.target, target_keys):
                self.training_variance = 1 / provenance.source.effective_rows + 1 / provenance.target.effective_rows

        if self.record and variation is None and not self.is_new_row.any():
            self.deployed_logits = {name: self.record.deployed[name][self._record_rows] for name in model.stages}
        else:
            self.deployed_logits = {
                name: compute_deployed_logits(node, source, n_jobs) for name, node in model.stages.items()
            }
        self.logits = dict(self.deployed_logits)
        if self.record:
            for name, deployed in self.deployed_logits.items():
                held_out = self.record.logits[name][self._record_rows]
                if variation is not None:
                    held_out = deployed + (held_out - self.record.deployed[name][self._record_rows])
                self.logits[name] = np.where(self.is_new_row, deployed, held_out)

    def compute_unbalanced_ratio(self, kind: str) -> Float64Array:
        return combine_logits(self.model.ratio_specs[kind], self.logits)

    def compute_ratio(self, kind: str) -> Float64Array:
        """Return the ratio of each source row, which for training rows is balanced if `kind` is."""
        if self.record is None or kind not in self.record.ratios:
            return self.compute_unbalanced_ratio(kind)
        ratio = self.record.ratios[kind][self._record_rows]
        if self.variation is not None:
            nominal_ratio = combine_logits(self.model.ratio_specs[kind], self.record.logits)[self._record_rows]
            ratio = ratio / nominal_ratio * self.compute_unbalanced_ratio(kind)
        return np.where(self.is_new_row, self.compute_unbalanced_ratio(kind), ratio) if self.is_new_row.any() else ratio

    def compute_factors(self, kind: str, normalize: str | None = "auto") -> Float64Array:
        """Return ratio * constant, with the constant of `source_weights` given a `record`, or else of `weights`."""
        ratio = self.compute_ratio(kind)
        if self.record:
            scale_change = self.model.get_scale(kind, normalize) / self.nominal_model.get_scale(kind, normalize)
            return ratio * (self.record.compute_scale(self.model, kind, normalize) * scale_change)
        row_scales = self.model.compute_row_scales(self.source.columns, kind, normalize, self.n_jobs)
        return self.model.compute_weights(ratio, kind=kind, normalize=normalize, row_scales=row_scales)

    def compute_replica_factors(self, kind: str, rows: RowSelection) -> Float64Array:
        """Return ratio * constant, of shape (replicas, rows). `rows` selects among the rows of nonzero weight."""
        ratios = evaluate_replicas(self.model, kind, self._select_columns(rows), n_jobs=self.n_jobs)
        return self.model.compute_weights(ratios, kind=kind, out=ratios).T

    def compute_variation_ratios(self, kind: str, rows: RowSelection, names: Collection[str]) -> Float64Array:
        """Return the nominal deployed ratio and those of `names`, of shape (rows, 1 + names). `rows` is as above."""
        columns = self._select_columns(rows)
        return evaluate_ratios(self.nominal_model, kind, columns, variations=(None, *names), n_jobs=self.n_jobs)

    def _select_columns(self, rows: RowSelection) -> list[FloatArray]:
        indices = np.arange(self.source.table.n_rows)[self.source.nonzero_rows][rows]
        return [column[indices] for column in self.source.columns]

    def compute_event_factors(self, kind: str, variables: Sequence[Name]) -> EventFactors | None:
        """Combine the factors of each event's objects as `apply` does, or return None if it writes no event weight.

        The event-level ones of `variables` are selected for comparison.

        Raises
        ------
        OptionError
            If the model cannot give an event weight.
        """
        model, source = self.model, self.source
        if (source_events := find_event_rows(source)) is None:
            return None
        source_rows, event_indices = source_events
        prior = source.get_input_weights()[source.nonzero_rows]
        if not np.array_equal(prior, prior[source_rows][event_indices]):  # the priors are per object
            return None
        event_columns = source.table.find_event_columns(variables)
        normalize = model.choose_normalize("auto")
        rule = choose_model_event_rule(model, kind, normalize, None, event_columns)
        if rule.combination == "none":
            return None

        event_level_factors, notes = None, []
        if rule.event_kind is not None:
            event_level_factors = self.compute_factors(rule.event_kind, rule.event_normalize)[source.nonzero_rows]
            notes.append(
                "Events with no object are in neither sample, so their fraction is neither matched nor checked. They "
                "get the event-level factor where it was learned, and 1 elsewhere."
            )
        object_factors = self.compute_factors(kind, normalize)[source.nonzero_rows]
        factors = rule.combine_factors(object_factors, event_indices, len(source_rows), event_level_factors)
        factors *= rule.get_event_scale(model)
        event_features = [quote_name(name) for name in event_columns if name in model.schema.names]
        if rule.combination == "fake_factor" and event_features:
            notes.append(
                "A fake factor is applied in full to each object, so its dependence on the event-level "
                f"{format_list(event_features)} enters an event's weight once for each object."
            )

        sums_weights = model.metadata.parameters.get("yields", "weights") == "weights"
        keeps_yield = rule.combination == "product" and normalize == "source" and sums_weights
        columns, target_rows = [], None
        if keeps_yield and model.metadata.get_base_kind(kind) == "conditional":
            columns = [name for name in event_columns if name in model.schema.names[: model.n_z]]
        elif keeps_yield and self.target and (target_events := find_event_rows(self.target)):
            columns, target_rows = event_columns, target_events[0]
        return EventFactors(rule.combination, factors, source_rows, keeps_yield, columns, target_rows, notes)
