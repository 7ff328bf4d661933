"""Translation of icenet's steering cards to steelyard's cards."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from steelyard.cards.names import format_name_hint
from steelyard.cards.settings import CardSection, NameList, validate_card
from steelyard.exceptions import Option, OptionError
from steelyard.reweighting.variants import Mode

MAX_EDGES = 10_000  # card.yml lists every edge, and must stay within the size limits of a card

_EPSILON = 1e-12  # icenet's lower bound on the argument of a logarithm or a square root
_TRANSFORM_AND_INVERSE: dict[str | None, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    None: (np.asarray, np.asarray),
    "log10": (lambda values: np.log10(np.maximum(values, _EPSILON)), lambda values: 10.0**values),
    "sqrt": (lambda values: np.sqrt(np.maximum(values, _EPSILON)), np.square),
    "square": (np.square, np.sqrt),
}

type ClassLabel = Literal[0, 1]
type ReweightMode = Literal["write", "write-skip", "load", "load-skip"]
type UnusedValue = Any
"""The value of a key that is accepted, and reported as unused."""


class AirwParam(CardSection):
    mode: Mode | None = "LR"
    max_reg: PositiveFloat | None = None
    active_model: UnusedValue = None
    optimal_dequantize: UnusedValue = None


class HistParam(CardSection):
    """The keys of `hist_param`. `ValidatedHistParam` checks their values, which only the histogram types read."""

    bins: Any = None
    binmode: Any = None
    transform: Any = None
    pseudo_type: Any = "product"
    max_reg: Any = None


class ValidatedHistParam(CardSection):
    bins: list[Annotated[list[float], Field(min_length=2, max_length=MAX_EDGES)]]
    binmode: list[Literal["linear", "log10", "edges"]] | None
    transform: list[Literal["log10", "sqrt", "square"] | None] | None
    pseudo_type: Literal["product", "geometric_mean"]
    max_reg: PositiveFloat | None


class DiffParam(CardSection):
    type: Literal["AIRW", "1D", "2D", "pseudo-ND"] = "AIRW"
    var: NameList | None = None
    renorm_weight_to_count: bool = False
    maxevents: PositiveInt | None = None
    AIRW_param: AirwParam = AirwParam()
    hist_param: HistParam = HistParam()


class ReweightParam(CardSection):
    reweight: bool | None = None
    reweight_mode: ReweightMode | None = None
    var: NameList | None = None
    differential: bool = True
    equal_frac: bool | None = None
    reference_class: ClassLabel | None = None
    diff_param: DiffParam = DiffParam()


class ObsReweight(CardSection):
    transform_mode: Mode | None = "LR"
    maxW: PositiveFloat | None = None
    tau_values: list[PositiveFloat] | None = None
    lambda_shrink: Annotated[float, Field(ge=0, le=1)] | None = None
    renorm_origin: ClassLabel | None = None
    C0: ClassLabel = 0
    C1: ClassLabel = 1
    active: UnusedValue = None
    save_parquet: UnusedValue = None
    EPS: UnusedValue = None
    var: UnusedValue = None
    edges: UnusedValue = None
    set_filter: UnusedValue = None


# These three sections also have keys for the rest of icenet.
class RunMode(CardSection, extra="allow"):
    reweight: bool | None = None
    reweight_mode: ReweightMode | None = None
    reweight_param: ReweightParam = ReweightParam()


class PlotParam(CardSection, extra="allow"):
    OBS_reweight: ObsReweight = ObsReweight()


class IcenetCard(CardSection, extra="allow"):
    train_runmode: RunMode
    eval_runmode: RunMode
    plot_param: PlotParam = PlotParam()


class _Phase:
    """How training or evaluation uses Stage 1, with the alternative locations of each key merged."""

    def __init__(self, name: str, section: RunMode, default_mode: ReweightMode) -> None:
        self.name = name
        self.param = param = section.reweight_param
        self.diff = diff = param.diff_param
        self.diff_key = f"{name}.reweight_param.diff_param"
        reweight = _merge_duplicate_key("reweight", name, section, "reweight_param", param)
        mode = _merge_duplicate_key("reweight_mode", name, section, "reweight_param", param)
        self.z = _merge_duplicate_key("var", f"{name}.reweight_param", param, "diff_param", diff)
        if reweight is None:
            reweight = mode is not None or "reweight_param" in section.model_fields_set
        self.reweights = reweight
        self.mode = mode or default_mode
        self.has_stage1 = reweight and param.differential
        self.applies_stage1 = self.has_stage1 and not self.mode.endswith("-skip")
        self.stage1_mode = diff.AIRW_param.mode or "identity"
        self.max_factor = (diff.AIRW_param if diff.type == "AIRW" else diff.hist_param).max_reg


def _merge_duplicate_key(key: str, outer_path: str, outer: BaseModel, inner_name: str, inner: BaseModel) -> Any:
    """Return the value of `key`, which may be set in a section, in its subsection, or equally in both."""
    outer_value, inner_value = getattr(outer, key), getattr(inner, key)
    if outer_value is None:
        return inner_value
    if inner_value not in (None, outer_value):
        raise ValueError(
            f"{outer_path}.{key} is {outer_value!r}, but {outer_path}.{inner_name}.{key} is {inner_value!r}; keep one"
        )
    return outer_value


def is_icenet_card(card: dict[str, Any]) -> bool:
    return not IcenetCard.model_fields.keys().isdisjoint(card)


def translate_card(
    content: dict[str, Any], stage1_path: Path, z: list[str] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """Return the steelyard card for the icenet card `content`, and messages for the user.

    `stage1_path` is the file that the mode `load` reads, and `z` overrides the card's `var`.
    """
    card = validate_card(IcenetCard, content)
    training = _Phase("train_runmode", card.train_runmode, "write")
    evaluation = _Phase("eval_runmode", card.eval_runmode, "load")
    obs_reweight = card.plot_param.OBS_reweight
    stage1_mode = evaluation.stage1_mode if evaluation.applies_stage1 else "identity"
    stage2_mode = obs_reweight.transform_mode or "identity"
    kind = _select_kind(training, evaluation, stage1_mode, stage2_mode)

    messages = []
    if unused_keys := list(_find_unused_keys(card, "")):
        messages.append(f"icenet keys that are not used: {', '.join(unused_keys)}")
    target_class = _get_target_class(training, evaluation, obs_reweight)
    if target_class == 0:
        messages.append("reference_class is 0, so the target is class 0, and the source, which is reweighted, class 1")
    if training.param.equal_frac is False:
        messages.append("equal_frac is false, but classes are always balanced: that scales the ratio by a constant")

    settings = {
        "kind": kind,
        "strategy": "single",
        "z": z or training.z or evaluation.z,
        "stage2": {
            "mode": stage2_mode,
            "max_factor": obs_reweight.maxW,
            "shrink": obs_reweight.lambda_shrink or 0.0,
            "temperatures": [value for value in obs_reweight.tau_values or () if value != 1],
        },
        **_translate_normalization(training, evaluation, obs_reweight, target_class, kind),
    }
    if training.has_stage1 or evaluation.applies_stage1:
        fitting = training if training.has_stage1 else evaluation
        z = z or fitting.z or training.z or evaluation.z
        if not z:
            raise OptionError(f"{fitting.name}.reweight_param.var must list the z columns, or give ", Option("z"))
        if evaluation.applies_stage1:
            _require_same_stage1(fitting, evaluation)
        stage1 = {
            "max_rows": fitting.diff.maxevents,
            "mode": stage1_mode if kind == "custom" else "LR",
            "max_factor": (evaluation.applies_stage1 and evaluation.max_factor) or fitting.max_factor,
            "load": str(stage1_path) if fitting.mode.startswith("load") else None,
        }
        if fitting.diff.type != "AIRW":
            stage1.update(classifier="histogram", parameters=_translate_histogram(fitting, z))
        settings.update(z=z, stage1=stage1, strategy="amortized" if training.applies_stage1 else "non-amortized")
    return settings, messages


def _get_target_class(training: _Phase, evaluation: _Phase, obs_reweight: ObsReweight) -> int:
    labels = [phase.param.reference_class for phase in (training, evaluation) if phase.reweights]
    if 0 in labels and 1 in labels:
        raise ValueError(f"eval_runmode's reference_class must be train_runmode's, {labels[0]}, got {labels[1]}")
    source, target = (1, 0) if 0 in labels else (0, 1)
    if (obs_reweight.C0, obs_reweight.C1) not in ((0, 1), (source, target)):
        raise ValueError(
            f"plot_param.OBS_reweight.C0 and C1 must be {source} and {target} where reference_class is {target}, "
            f"got {obs_reweight.C0} and {obs_reweight.C1}"
        )
    return target


def _translate_normalization(
    training: _Phase, evaluation: _Phase, obs_reweight: ObsReweight, target_class: int, kind: str
) -> dict[str, Any]:
    """Return the keys `normalize` and `yields` that reproduce these steps of icenet's evaluation.

    1. Where Stage 1 is applied, `renorm_weight_to_count` scales each class to its number of rows.
    2. Wherever `reweight` is on, `equal_frac` scales the source to the target's yield.
    3. Stage 2 multiplies in. Its mean is about 1, or target yield / source yield if it was trained on unequal classes.
    4. `renorm_origin` scales the result to the yield that this class had after step 2.
    """
    counts_rows = evaluation.applies_stage1 and evaluation.diff.renorm_weight_to_count
    is_training_balanced = training.param.equal_frac is not False
    equal_frac = is_training_balanced if evaluation.param.equal_frac is None else evaluation.param.equal_frac
    is_evaluation_balanced = evaluation.reweights and equal_frac
    normalize: str | None
    if "renorm_origin" not in obs_reweight.model_fields_set:  # icenet requires the key, so this default is steelyard's
        normalize = "source" if is_training_balanced else "target"
    elif obs_reweight.renorm_origin is not None:
        normalize = "target" if is_evaluation_balanced or obs_reweight.renorm_origin == target_class else "source"
    elif kind == "custom":  # its mean is not about 1, so neither sample's yield applies
        normalize = None
    elif is_evaluation_balanced or not (training.reweights and is_training_balanced):
        normalize = "target"
    else:
        normalize = "source" if counts_rows else None
    return {"normalize": normalize, "yields": "rows" if counts_rows else "weights"}


def _select_kind(training: _Phase, evaluation: _Phase, stage1_mode: str, stage2_mode: str) -> str:
    """Return the kind of ratio that evaluation applies, or raise `ValueError` if the combination is meaningless."""
    is_amortized = training.applies_stage1
    if is_amortized and training.stage1_mode != "LR":
        raise ValueError(
            f"{training.diff_key}.AIRW_param.mode must be LR with reweight_mode {training.mode}, got "
            f"{training.stage1_mode}\nStage 2 would learn neither the joint nor the conditional ratio"
        )
    match is_amortized, stage1_mode, stage2_mode:
        case (True, "LR", "LR") | (False, "identity", "LR"):
            return "joint"
        case (True, "identity", "LR") | (False, "inverse-LR", "LR"):
            return "conditional"
        case (True, "inverse-LR", "LR"):
            raise ValueError(
                "Stage 2 has learnt the conditional ratio, and dividing that by Stage 1 gives no meaningful ratio\n"
                f"Set {evaluation.diff_key}.AIRW_param.mode to LR (joint), or train_runmode's reweight_mode to "
                "write-skip (conditional)"
            )
        case (False, "LR", "LR"):
            raise ValueError(
                "Stage 2 has learnt the joint ratio, and multiplying that by Stage 1 counts z twice\n"
                f"Set {evaluation.diff_key}.AIRW_param.mode to inverse-LR (conditional), or train_runmode's "
                "reweight_mode to write (joint)"
            )
    return "custom"


def _require_same_stage1(fitting: _Phase, evaluation: _Phase) -> None:
    """Raise `ValueError` if evaluation describes a Stage 1 other than the fitted one, which it uses."""
    expected, actual = fitting.diff, evaluation.diff
    if fitting.z and evaluation.z and fitting.z != evaluation.z:
        raise ValueError(f"eval_runmode's var must be train_runmode's, {fitting.z}, got {evaluation.z}")
    if "type" in actual.model_fields_set and actual.type != expected.type:
        raise ValueError(f"eval_runmode's diff_param.type must be train_runmode's, {expected.type}, got {actual.type}")
    for key in actual.hist_param.model_fields_set - {"max_reg"}:
        if expected.type != "AIRW" and getattr(actual.hist_param, key) != getattr(expected.hist_param, key):
            raise ValueError(f"eval_runmode's hist_param.{key} must be the same as train_runmode's")


def _translate_histogram(phase: _Phase, z: list[str]) -> dict[str, Any]:
    """Return the parameters of the `HistogramClassifier` that `hist_param` describes."""
    path, histogram_type, z_count = f"{phase.diff_key}.hist_param", phase.diff.type, len(z)
    try:
        param = validate_card(ValidatedHistParam, phase.diff.hist_param.model_dump())
    except ValueError as error:
        raise ValueError(f"{path}.{error}") from None
    if histogram_type not in ("pseudo-ND", f"{z_count}D"):
        raise ValueError(
            f"{phase.diff_key}.type {histogram_type} does not match the {z_count} variables {z}; "
            "pseudo-ND takes any number"
        )
    spacings = param.binmode or ["linear"] * z_count
    transforms = param.transform or [None] * z_count
    for key, values in (("bins", param.bins), ("binmode", spacings), ("transform", transforms)):
        if len(values) < z_count:
            raise ValueError(f"{path}.{key} must have an entry for each of {z}, got {len(values)}")

    parameters: dict[str, Any] = {
        "bins": [],
        "combine": param.pseudo_type if histogram_type == "pseudo-ND" else "joint",
    }
    for index in range(z_count):
        edges = _compute_edges(f"{path}.bins[{index}]", param.bins[index], spacings[index], transforms[index])
        parameters["bins"].append(edges)
        if transforms[index] == "square":
            parameters.setdefault("absolute", []).append(index)
    return parameters


def _compute_edges(key: str, bins: list[float], spacing: str, transform: str | None) -> list[float]:
    """Return the bin edges in the variable's units, as the inverse transform of the edges of the transformed value."""
    if spacing == "edges":
        edges = np.abs(bins) if transform == "square" else np.array(bins)
    elif len(bins) == 3 and bins[2].is_integer() and 2 <= bins[2] <= MAX_EDGES:
        forward, inverse = _TRANSFORM_AND_INVERSE[transform]
        with np.errstate(all="ignore"):
            low, high = forward(bins[:2])
            if spacing == "linear":
                edges = inverse(np.linspace(low, high, int(bins[2])))
            else:
                edges = inverse(np.geomspace(max(low, _EPSILON), max(high, _EPSILON), int(bins[2])))
    else:
        raise ValueError(f"{key} must be [min, max, number of edges], with 2 to {MAX_EDGES:,} edges, got {bins[:5]}")
    if not (np.isfinite(edges).all() and all(np.diff(edges) > 0)):
        raise ValueError(
            f"{key} must give increasing edges with binmode {spacing} and transform {transform}, got {bins[:5]}"
        )
    return list(map(float, edges))


def _find_unused_keys(section: BaseModel, prefix: str) -> Iterator[str]:
    """Yield the dotted keys that are set in `section` and have no effect."""
    fields: dict[str, Any] = type(section).model_fields
    for key, value in section:
        if key not in fields:
            # A misspelled section would otherwise silently run with its defaults.
            unset_keys = [name for name in fields if name not in section.model_fields_set]
            if get_close_matches(key, unset_keys, cutoff=0.85):
                raise ValueError(f"unknown key {prefix}{key}{format_name_hint(key, unset_keys)}")
            yield prefix + key
        elif isinstance(value, BaseModel):
            yield from _find_unused_keys(value, f"{prefix}{key}.")
        elif fields[key].annotation is UnusedValue and key in section.model_fields_set:
            yield prefix + key
