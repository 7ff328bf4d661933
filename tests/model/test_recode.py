import numpy as np
import pytest

from steelyard.data.sample import read_sample
from steelyard.data.schema import Feature, Schema, learn_schema
from steelyard.data.table import Table
from steelyard.model.converters import recode_categories
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import External, Grid, Indicator, Mapped, Scaled

ERAS = tuple("ABCDEFGHI")
FITTED = Schema((Feature("pt", sentinels=(-1.0, -9.0)), Feature("era", ERAS)))
NODES = {
    "native": Grid((1,), (np.arange(1.0, 9),), np.arange(10.0)),
    "called": Mapped(
        (Scaled(0), *(Indicator(1, float(code)) for code in range(9))), External(lambda x: x @ np.arange(1, 11), 10, "")
    ),
}


@pytest.mark.parametrize("node", NODES.values(), ids=NODES)
@pytest.mark.parametrize("eras", ["I", "BE", "ACDEFGI", "ABCDEFGHI"])
def test_fewer_categories_keep_their_values(node, eras):
    schema = Schema((Feature("pt", sentinels=(-9.0, -1.0)), Feature("era", tuple(eras))))
    rows = Table({"pt": np.arange(len(eras) + 1.0), "era": [*eras, None]}, "rows")
    reused = recode_categories(node, FITTED, schema, "Stage 1")
    np.testing.assert_array_equal(
        evaluate_logits(reused, schema.read_columns(rows)), evaluate_logits(node, FITTED.read_columns(rows))
    )


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ((FITTED.features[0], Feature("era", ("A", "Z"))), "no 'Z' in column 'era'"),
        ((FITTED.features[0], Feature("era")), "text in column 'era', unlike"),
        ((Feature("pt"), FITTED.features[1]), r"missing=\[-1.0, -9.0\] in column 'pt', and this fit has missing=\[\]"),
    ],
)
def test_incompatible_schema_is_rejected(features, message):
    with pytest.raises(ValueError, match=f"Stage 1 was fitted with {message}"):
        recode_categories(NODES["native"], FITTED, Schema(features), "Stage 1")


def test_reused_stage_keeps_categories_that_the_new_fit_would_pool():
    rows = {"pt": np.zeros(502), "era": ["A"] * 500 + ["B", "Z"]}
    fitted = Schema((Feature("pt"), Feature("era", ERAS[:8], pooled=True)))
    schema = learn_schema([read_sample(rows, None, "source")], ["pt", "era"], reused=fitted)
    reused = recode_categories(NODES["native"], fitted, schema, "Stage 1")
    assert evaluate_logits(reused, schema.read_columns(Table(rows, "rows")))[-3:].tolist() == [0, 1, 8]
