"""Build a reweighter from a card's settings, and apply the card's stage options after the fit."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from steelyard.cards.classifiers import make_classifier
from steelyard.cards.names import format_name_hint
from steelyard.cards.settings import FitSettings
from steelyard.estimators.reweighters import ConditionalReweighter, Reweighter, load
from steelyard.exceptions import Option, OptionError
from steelyard.learners.preprocessing import DEFAULT_FOLDS
from steelyard.model.metadata import CardNotes
from steelyard.reweighting.config import DEFAULT_SUBSAMPLE_SIZE
from steelyard.reweighting.variants import Mode, StageOptions

_log = logging.getLogger("steelyard")


def make_classifiers(settings: FitSettings) -> dict[str, Any]:
    """Return the classifier of each stage, after validating its parameters."""
    stages = {"stage1": settings.stage1, "stage2": settings.stage2}
    return {
        key: make_classifier(settings.get_classifier_name(stage), stage.parameters, key)
        for key, stage in stages.items()
    }


def make_reweighter(
    settings: FitSettings, classifiers: dict[str, Any], n_jobs: int | None
) -> Reweighter | ConditionalReweighter:
    """Return the unfitted estimator. `settings.x` must be explicit."""
    features = [*settings.z, *settings.x]
    for name in settings.missing if isinstance(settings.missing, dict) else ():
        if name not in features:
            raise ValueError(f"missing.{name} is not in z or x{format_name_hint(name, features)}")
    options: dict[str, Any] = {
        "max_ratio": settings.max_ratio,
        "missing": settings.missing or None,
        "balance": settings.balance[0] if settings.balance in (["auto"], ["means"]) else settings.balance or None,
        "event_id": settings.event_id or None,
        "yields": settings.yields,
        "random_state": settings.seed,
        "n_replicas": settings.replicas,
        "n_folds": settings.folds or DEFAULT_FOLDS,
        "subsample_size": settings.subsample_size or DEFAULT_SUBSAMPLE_SIZE,
        "n_jobs": n_jobs,
    }
    if settings.strategy == "single" or not settings.z:
        return Reweighter(settings.x, classifier=classifiers["stage2"], **options)
    return ConditionalReweighter(
        settings.z,
        settings.x,
        strategy=settings.strategy,
        preserve_z=settings.preserve_z,
        stage1_rows=settings.stage1.max_rows,
        **classifiers,
        **options,
    )


def list_tempered_kinds(settings: FitSettings) -> dict[str, float]:
    """Return the temperatures to compare, by the name of their kind."""
    return {f"{settings.effective_kind}@{value:g}": value for value in settings.stage2.temperatures}


def apply_stage_options[Fitted: Reweighter | ConditionalReweighter](
    fitted: Fitted, settings: FitSettings, *, kind_is_fixed: bool
) -> Fitted:
    """Return a copy with the card's caps, modes, shrinkage and temperatures, whose model stores the card's defaults."""
    stage1_settings, stage2_settings, chosen_kind = settings.stage1, settings.stage2, settings.effective_kind
    kinds = {kind: (kind, 1.0) for kind in (*fitted.model_.ratio_specs, chosen_kind)}
    kinds |= {name: (chosen_kind, temperature) for name, temperature in list_tempered_kinds(settings).items()}
    for name, (kind, temperature) in kinds.items():
        modes: tuple[Mode, Mode] = (stage1_settings.mode, stage2_settings.mode) if kind == "custom" else ("LR", "LR")
        stage1 = StageOptions(modes[0], max_factor=stage1_settings.max_factor)
        stage2 = StageOptions(modes[1], temperature, stage2_settings.max_factor, stage2_settings.shrink)
        if name not in fitted.model_.ratio_specs or (stage1, stage2) != (StageOptions(), StageOptions()):
            fitted = fitted.with_stages(kind, name=name, stage1=stage1, stage2=stage2)
    if chosen_kind == "custom":
        _log.warning("note: the stages' modes are applied as written, so the result is no density ratio")
    default_kind = chosen_kind if kind_is_fixed or chosen_kind == "custom" else None
    card = replace(fitted.model_.metadata.card, kind=default_kind, normalize=settings.normalize)
    return fitted.with_card(replace(card, object_combination=settings.object_combination))


def extract_reusable_stage1(fitted: ConditionalReweighter, settings: FitSettings) -> Reweighter:
    """Return Stage 1 alone, with the settings that another run must have to reuse it."""
    return fitted.marginal_model().with_card(CardNotes(stage1=_get_stage1_settings(settings)))


def load_stage1(settings: FitSettings) -> Reweighter | None:
    """Load the card's Stage 1, if it names one, and check that it has the settings that this card would fit with."""
    if not settings.stage1.load:
        return None
    path = Path(settings.stage1.load)
    if not path.exists():
        hint = Option("stage1", "DIR/stage1.steelyard")
        raise OptionError(f"there is no saved Stage 1 at {path}\nGive ", hint, " of the run that wrote it")
    saved = load(path)
    if not isinstance(saved, Reweighter):
        raise ValueError(f"{path} holds both stages; give the stage1.steelyard beside it")
    if (z := list(saved.model_.schema.names)) != settings.z:
        raise ValueError(f"the Stage 1 in {path} was fitted on z = {z}, and this run has {settings.z}")
    saved_settings = saved.model_.metadata.card.stage1
    for key, value in _get_stage1_settings(settings).items():
        if saved_settings and saved_settings.get(key) != value:
            raise ValueError(
                f"the Stage 1 in {path} was fitted with other settings\n"
                f"Its stage1.{key} is {str(saved_settings.get(key))[:200]}, and this run has {str(value)[:200]}"
            )
    return saved


def _get_stage1_settings(settings: FitSettings) -> dict[str, Any]:
    stage = settings.stage1
    return {
        "classifier": settings.get_classifier_name(stage),
        "parameters": stage.parameters,
        "max_rows": stage.max_rows,
    }
