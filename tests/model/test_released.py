"""Models that earlier releases saved still give the same ratios.

In each directory of `released/`, ratios.parquet holds what each MODEL.steelyard gave on rows.parquet:

    MODEL/KIND                       the ratio
    MODEL/KIND/replica N             that of a replica
    MODEL/KIND/weight NORMALIZE      the weight, for a prior of 1
    MODEL/KIND/weight NORMALIZE N    that of a replica
    MODEL/KIND/variation NAME        the weight of a variation, for a prior of 1 and the target's yield
    MODEL/KIND/replica0              in 0.2.0/, the ratio of the first replica
    MODEL/KIND/weight                in 0.2.0/, the weight with the prior `w`

freeze.py writes the directory of a new format. The models in 0.2.0/ have format 2, and were fitted by that release.
"""

from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import steelyard as sy
from steelyard.model.codec import LAYOUTS, get_stored_fields
from steelyard.model.serialization import FORMAT, load_model, save_model
from steelyard.model.variations import Shift

RELEASED = Path(__file__).with_name("released")
FILES = sorted(RELEASED.glob("*/*.steelyard"))
NEWEST = sorted(RELEASED.glob(f"format-{FORMAT}/*.steelyard"))


def compute_stored_column(reweighter, rows, column):
    _, kind, *output = column.split("/")
    match "".join(output).split():
        case ["replica", replica]:
            return reweighter.replica_ratios(rows, kind=kind)[:, int(replica)]
        case ["variation", name]:
            return reweighter.weights(rows, 1.0, "target", kind=kind, variation=name)
        case ["replica0"]:
            return reweighter.replica_ratios(rows, kind=kind)[:, 0]
        case ["weight"]:
            return reweighter.weights(rows, "w", kind=kind)
        case ["weight", normalize]:
            return reweighter.weights(rows, 1.0, normalize, kind=kind)
        case ["weight", normalize, replica]:
            return reweighter.replica_weights(rows, 1.0, normalize, kind=kind)[:, int(replica)]
    return reweighter.ratio(rows, kind=kind)


@cache
def read_tables(directory):
    return pq.read_table(directory / "rows.parquet"), pq.read_table(directory / "ratios.parquet")


def get_test_id(file):
    return f"{file.parent.name}/{file.stem}"


@pytest.mark.parametrize("file", FILES, ids=get_test_id)
def test_a_released_model_gives_its_stored_ratios_also_after_saving_it_again(file, tmp_path):
    (rows, stored), reweighter = read_tables(file.parent), sy.load(file)
    reweighter.save(tmp_path / "again.steelyard")
    reloaded, columns = (
        sy.load(tmp_path / "again.steelyard"),
        [c for c in stored.column_names if c.startswith(f"{file.stem}/")],
    )
    assert columns
    for column in columns:
        actual = compute_stored_column(reweighter, rows, column)
        # The stored rows are this model's training source, which a file of format 2 does not recognize.
        is_unscaled = get_test_id(file) == "format-2/seen" and "weight" in column
        scale = reweighter.model_.ratio_specs["joint"].seen_scale if is_unscaled else 1
        np.testing.assert_allclose(actual * scale, stored[column], 1e-5, err_msg=column)  # float32 rounds by ISA
        assert np.array_equal(compute_stored_column(reloaded, rows, column), actual), column


def test_format_2_weights_of_training_rows_are_recovered_by_scaling():
    (rows, stored), reweighter = read_tables(RELEASED / "format-2"), sy.load(RELEASED / "format-2" / "seen.steelyard")
    seen_scale = reweighter.model_.ratio_specs["joint"].seen_scale
    assert seen_scale > 1.01
    np.testing.assert_allclose(reweighter.weights(rows) * seen_scale, stored["seen/joint/weight source"])


@pytest.mark.parametrize("file", NEWEST, ids=get_test_id)
def test_the_format_is_frozen(file, tmp_path):
    """A release rejects fields that it does not know, so even a new field needs a new format number."""
    save_model(load_model(file), tmp_path / "again.steelyard")
    assert (tmp_path / "again.steelyard").read_bytes() == file.read_bytes()


def list_used_fields(value):
    """Yield (class, key) for each field that differs from its default."""
    if is_dataclass(value):
        for key, field in zip(get_stored_fields(type(value)), fields(value), strict=True):
            field_value = getattr(value, field.name)
            is_empty = (
                field_value.size == 0 if isinstance(field_value, np.ndarray) else field_value in ((), {}, field.default)
            )
            yield from [] if is_empty else [(type(value), key), *list_used_fields(field_value)]
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_used_fields(item)


def test_the_stored_models_use_every_field_of_the_format():
    used = {field for file in NEWEST for field in list_used_fields(load_model(file))}
    unused = {(cls, key) for cls in LAYOUTS for key in get_stored_fields(cls)} - used
    assert unused == {(Shift, "logit")}  # only the shifts of replicas have one, and those are sampled on use
