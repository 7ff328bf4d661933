from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from steelyard._support.runtime import build_info, use_instruction_set

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(params=build_info().instruction_sets)
def isa(request):
    """Run the test on each instruction set that this processor has."""
    with use_instruction_set(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    """The directory of public data and cards beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the public data in ../shared")
    return directory
