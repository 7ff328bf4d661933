import hashlib
import json
import os
import pickle
import re
import struct
from collections.abc import Mapping
from dataclasses import is_dataclass, make_dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from numpy.typing import NDArray

import steelyard as sy
from steelyard.data.precision import Rounding
from steelyard.data.schema import Feature, Schema
from steelyard.model.codec import LAYOUTS, Decoder, encode_json, get_stored_fields
from steelyard.model.metadata import CardNotes, FitMetadata
from steelyard.model.nodes import External, Sum
from steelyard.model.predict import RatioModel, evaluate_ratios, evaluate_replicas
from steelyard.model.serialization import FORMAT, load_model, save_model
from tests.model.reference import random_rows, two_stage_model

FORMAT_1 = Path(__file__).with_name("format-1.steelyard")
PREFIX = struct.Struct("<12sIQQ")


def unpack_file(content):
    """Read a file as docs/model-format.md describes it."""
    _, _, n_header, n_arrays = PREFIX.unpack_from(content)
    return json.loads(content[32 : 32 + n_header]), bytearray(content[32 + n_header : 32 + n_header + n_arrays])


def pack_file(header, arrays, file_format=1):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    content = PREFIX.pack(b"steelyard\r\n\x1a", file_format, len(text), len(arrays)) + text + arrays
    return content + hashlib.sha256(content).digest()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.steelyard"


def test_a_round_trip_changes_no_bit(rng, path):
    features = (Feature("<b>é\n", None, (-999.0, np.inf), -1 / 3, 2.0), Feature(7), Feature("inf", ("nan", "b")))
    model, rows = replace(two_stage_model(rng), schema=Schema(features, 3)), random_rows(rng, 600)
    save_model(model, path)
    content, loaded = path.read_bytes(), load_model(path)
    assert (loaded.schema, loaded.ratio_specs, loaded.n_z, loaded.metadata) == (
        model.schema,
        model.ratio_specs,
        1,
        model.metadata,
    )
    assert (loaded.needs_prior, loaded.prior_column, loaded.training_hashes) == (True, "weight", {})
    assert loaded.versions["numpy"] == np.__version__
    for kind in model.ratio_specs:
        for run in (evaluate_ratios, evaluate_replicas):
            before, after = (run(m, kind, rows) for m in (model, loaded))
            assert np.array_equal(before, after)
    save_model(loaded, path)
    assert path.read_bytes() == content


def test_a_file_of_format_1_gives_the_ratios_that_it_gave_when_written():
    model = load_model(FORMAT_1)
    stored = unpack_file(FORMAT_1.read_bytes())[0]["settings"]
    rows = np.array(stored["rows"], float)
    for kind, expected in stored["log_ratios"].items():
        np.testing.assert_allclose(evaluate_ratios(model, kind, rows, log=True), expected, rtol=0, atol=1e-6)
    for name in ("Scaled", "Curve", "Indicator", "Computed", "Mapped", "Forest", "Network", "Quadratic", "Grid", "Sum"):
        assert f'"type":"{name}"'.encode() in FORMAT_1.read_bytes()


def flatten_types(types):
    """Yield the given stored types, and those of their containers' items."""
    for stored_type in types:
        yield stored_type
        if stored_type.origin in (tuple, Mapping):
            yield from flatten_types(stored_type.arguments)


def list_type_words(types):
    """Return the words that describe stored types in format-1.txt, independently of Python names."""
    words = set()
    for origin, arguments in flatten_types(types):
        if origin is NDArray:
            words |= {"array", *arguments}
        elif origin is Literal:
            words |= set(arguments)
        else:
            words.add(LAYOUTS[origin][0] if origin in LAYOUTS else origin.__name__)
    return words


def test_every_field_of_format_1_is_still_read():
    """A union may gain members. Any other change to a released field needs a step in `_upgrade_header`."""
    current = {
        f"{tag}.{key}": list_type_words(types)
        for cls, (tag, _) in LAYOUTS.items()
        for key, (_, types) in get_stored_fields(cls).items()
    }
    released = dict(line.split(": ") for line in FORMAT_1.with_suffix(".txt").read_text().splitlines())
    del released["RatioModel.settings"]  # upgraded to notes
    del released["RatioModel.fingerprints"]  # dropped by the upgrade of format 2
    for name, description in released.items():
        expected = set(re.findall(r"\w+", description)) - {"of", "Foreign"}  # Foreign was never stored
        assert expected <= current[name], name


def test_layouts_cover_every_stored_dataclass():
    field_types = [types for cls in LAYOUTS for _, types in get_stored_fields(cls).values()]
    origins = {origin for types in field_types for origin, _ in flatten_types(types)}
    assert {RatioModel, *filter(is_dataclass, origins)} - {External} == LAYOUTS.keys()


def test_python_names_are_not_stored(monkeypatch):
    renamed_class = make_dataclass("DecimalRounding", [("decimal_count", int), ("upper_limit", float)])
    monkeypatch.setitem(LAYOUTS, renamed_class, LAYOUTS[Rounding])
    stored = encode_json(renamed_class(2, 1.5), renamed_class, bytearray())
    assert json.dumps(stored) == '{"type": "Rounding", "decimals": 2, "limit": 1.5}'
    assert Decoder(memoryview(b"")).decode_json(stored, renamed_class, "rounding") == renamed_class(2, 1.5)


def test_fields_are_declared_in_the_order_of_their_keys():
    """Keys are paired with fields by position, so a reordered field would be stored under the key of another."""
    for cls in LAYOUTS:
        stored_fields = get_stored_fields(cls)
        for key, (attribute, _) in stored_fields.items():
            assert attribute == key or attribute not in stored_fields, cls


def test_the_manual_lists_every_field():
    page = (Path(__file__).parents[2] / "docs" / "model-format.md").read_text(encoding="utf-8")
    for tag, keys in LAYOUTS.values():
        row = re.search(rf"^\| `{tag}` \|.*", page, re.MULTILINE)[0]
        assert set(keys.split()) <= set(re.findall(r"`(\w+)`", row))


def test_settings_of_format_1_become_metadata(path):
    header, arrays = unpack_file(FORMAT_1.read_bytes())
    card = {"kind": "joint", "normalize": "target", "na": {"source": ["-999"]}, "stage1": None}
    header["settings"] = {"parameters": {"n_folds": 3}, "warnings": ["coarse"], "command_line": card}
    path.write_bytes(pack_file(header, arrays))
    expected = CardNotes("joint", "target", na={"source": ("-999",)})
    assert load_model(path).metadata == FitMetadata({"n_folds": 3}, warnings=("coarse",), card=expected)


def test_a_tempered_kind_of_format_1_becomes_a_variant(path):
    header, arrays = unpack_file(FORMAT_1.read_bytes())
    statistics = {"max_ratio": None, "n_clipped": 0, "removed": 0.0, "removed_share": 0.0}
    path.write_bytes(pack_file(header | {"settings": {"capped": {"marginal@2": statistics}}}, arrays))
    assert load_model(path).metadata.get_base_kind("marginal@2") == "marginal"


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"command_line": {"cuts": 3}}, "model.notes.card.cuts cannot be 3"), ({"capped": 3}, "its header of format 1")],
)
def test_invalid_settings_of_format_1_are_rejected(path, settings, message):
    header, arrays = unpack_file(FORMAT_1.read_bytes())
    path.write_bytes(pack_file(header | {"settings": settings}, arrays))
    with pytest.raises(ValueError, match=f"not a valid model: {message}"):
        load_model(path)


def test_file_truncated_at_any_size_is_rejected(path):
    content = FORMAT_1.read_bytes()
    for size in [*range(1, 40), *range(40, len(content), 397), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"model\.steelyard is truncated"):
            load_model(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "it is empty"),
        (lambda content: pickle.dumps([1] * 50), "not a steelyard model file"),
        (lambda content: content + b"\0", "checksum"),
        (lambda content: content[:-50] + bytes([content[-50] ^ 1]) + content[-49:], "checksum"),
        (lambda content: content[:16] + b"\xff" * 8 + content[24:], "truncated"),
        (lambda content: pack_file(*unpack_file(content), file_format=4), "format 4, which is newer .* upgrade"),
        (lambda content: pack_file(b"[" * 100_000, b""), "not a valid model"),
    ],
)
def test_other_files_are_rejected(path, change, message):
    path.write_bytes(change(FORMAT_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_model(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header["shifts"][0]["layers"]["values"].update(shape=[2]), "a shift must be"),
        (lambda header: header["shifts"][0]["layers"]["values"].update(shape=[2, 1]), "must hold row indices"),
        (lambda header: header["shifts"][0].update(stages={"other": 1.0}), r"stages \['other'\]"),
        (lambda header: header.update(variations={"a b": header["variations"]["v"]}), "name of a variation"),
    ],
)
def test_an_invalid_variation_is_rejected(path, change, message):
    rows, variations = {"x": [0, 1, 2] * 20}, {"v": sy.Variation(target_weight="1 + x")}
    sy.Reweighter(classifier=sy.HistogramClassifier()).fit(rows, rows, variations=variations).save(path)
    header, arrays = unpack_file(path.read_bytes())
    change(header)
    path.write_bytes(pack_file(header, arrays))
    with pytest.raises(ValueError, match=f"not a valid model: .*{message}"):
        load_model(path)


@pytest.mark.parametrize("field", ["roots", "left", "right", "column"])
@pytest.mark.parametrize("index", [-2, 12, 2**31 - 1])
@pytest.mark.parametrize("in_replica", [False, True])
def test_an_index_out_of_range_is_rejected(path, field, index, in_replica):
    header, arrays = unpack_file(FORMAT_1.read_bytes())
    forest = (header["replicas"][0] if in_replica else header["stages"])["stage1"]
    struct.pack_into("<i", arrays, forest[field]["offset"], index)
    path.write_bytes(pack_file(header, arrays))
    with pytest.raises(ValueError, match=r"not a valid model: .*(out of range|reads column)"):
        load_model(path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("value", {"dtype": "float64", "shape": [2**40], "offset": 0}, "value is larger than the file"),
        ("value", {"dtype": "object", "shape": [12], "offset": 0}, "value cannot be"),
        ("roots", {"dtype": "int32", "shape": [2**40, 0], "offset": 0}, "roots cannot be"),
        ("type", "External", "cannot be"),
    ],
)
def test_header_is_validated_before_arrays_are_read(path, field, value, message):
    header, arrays = unpack_file(FORMAT_1.read_bytes())
    header["stages"]["stage1"][field] = value
    path.write_bytes(pack_file(header, arrays))
    with pytest.raises(ValueError, match=message):
        load_model(path)


def list_locations(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        if key != "parameters":
            yield value, key
            yield from list_locations(value[key])


def test_fuzzed_files_are_rejected_or_run(path, rng):
    """The checksum is recomputed, so each mutation reaches the later checks. STEELYARD_FUZZ sets the file count."""
    save_model(two_stage_model(rng), path)
    content, rows, n_loaded = path.read_bytes(), random_rows(rng, 70), 0
    edge_values = [
        None,
        True,
        -1,
        0,
        1,
        2,
        3,
        2**31,
        2**70,
        0.5,
        1e308,
        "nan",
        "-inf",
        "",
        [],
        {},
        [0],
        [1, 1],
        [2**40, 0],
    ]
    words = [-1, 0, 1, 2, 3, 5, 11, 2**31 - 1, -(2**31), 0x7FF00000, 0x7FF80000, 0x7FEFFFFF]
    n_files = int(os.environ.get("STEELYARD_FUZZ", "300"))
    for _ in range(n_files):
        header, arrays = unpack_file(content)
        locations = list(list_locations(header))
        (container, key), (other, other_key) = (locations[i] for i in rng.integers(len(locations), size=2))
        match rng.integers(5):
            case 0:
                container[key] = edge_values[rng.integers(len(edge_values))]
            case 1:
                container[key] = json.loads(json.dumps(other[other_key]))
            case 2:
                del container[key]
            case _:
                for _ in range(rng.integers(1, 6)):
                    descriptor = rng.choice([h for h, k in locations if k == "offset" and "shape" in h])
                    byte_offset = min(
                        descriptor["offset"] + 4 * rng.integers(1 + np.prod(descriptor["shape"])), len(arrays) - 4
                    )
                    struct.pack_into("<i", arrays, byte_offset, rng.choice(words))
        path.write_bytes(pack_file(header, arrays, FORMAT))
        try:
            model = load_model(path)
            for kind in model.ratio_specs:
                assert not np.isnan(evaluate_ratios(model, kind, rows)).any()
        except ValueError:
            continue
        n_loaded += 1
    assert 0.05 < n_loaded / n_files < 0.7


def test_saving_external_classifier_suggests_pickle(rng, path):
    model = two_stage_model(rng)
    model = replace(model, stages={**model.stages, "stage2": Sum((External(np.sum, 3, "SVC"),), (1.0,))})
    with pytest.raises(TypeError, match=r"'stage2' uses SVC.* pickle"):
        save_model(model, path)
    assert not list(path.parent.iterdir())
