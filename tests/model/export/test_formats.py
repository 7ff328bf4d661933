import pytest

from steelyard.exceptions import OptionError
from steelyard.model.export.formats import export_model
from tests.model.export.cases import get_case


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("a.hpp", b"// A ratio"),
        ("a.H", b"// A ratio"),
        ("a.json", b"{"),
        ("a.json.gz", b"\x1f\x8b"),
        ("a.onnx", b"\x08"),
    ],
)
def test_suffix_selects_format(tmp_path, name, prefix):
    for suffix, library in ((".json", "correctionlib"), (".onnx", "onnxruntime")):
        if suffix in name.lower():
            pytest.importorskip(library)
    assert export_model(get_case("fitted_bins").model, tmp_path / name).path.read_bytes().startswith(prefix)


def test_unknown_suffix_and_inapplicable_option_raise(tmp_path):
    with pytest.raises(ValueError, match=r"a\.txt: end its name in \.hpp .* \.json .* \.onnx"):
        export_model(get_case("fitted_bins").model, tmp_path / "a.txt")
    with pytest.raises(OptionError, match=r"dtype='float32' does not apply to a \.hpp file"):
        export_model(get_case("fitted_bins").model, tmp_path / "a.hpp", dtype="float32")
    assert not list(tmp_path.iterdir())
