import json

import numpy as np
import pytest

from steelyard.model.codec import Decoder, encode_json
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import ComputedInput, Mapped, ModelNode, Quadratic, Sum

SQUARE = Quadratic(np.ones((1, 1)), np.zeros(1))


def encode_and_decode(node):
    arrays = bytearray()
    header = json.loads(json.dumps(encode_json(node, ModelNode, arrays)))
    return Decoder(memoryview(arrays)).decode_json(header, ModelNode, "part"), len(arrays)


def test_shared_input_is_stored_once_and_evaluated_in_each_scope():
    squared = ComputedInput(SQUARE)
    fourth = Mapped((squared,), SQUARE)
    node, n_bytes = encode_and_decode(Sum((fourth, Mapped((squared,), fourth)), (1.0, 1.0)))
    x = np.array([0.5, 2.0])
    np.testing.assert_array_equal(evaluate_logits(node, [x]), x**4 + x**8)
    assert n_bytes == 3 * 16


def test_exponential_expansion_of_shared_inputs_is_rejected():
    node = SQUARE
    for _ in range(30):
        node = Mapped((ComputedInput(node),) * 2, SQUARE)
    with pytest.raises(ValueError, match="repeats more than 1,000,000 records"):
        encode_and_decode(node)
