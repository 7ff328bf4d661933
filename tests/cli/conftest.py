from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import steelyard as sy
from steelyard.cli.main import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    def get_error_message(self):
        """Assert that the command exited with status 2 and an error of at most two lines, and return that error."""
        message = self.err[self.err.index("steelyard: error: ") :]
        assert self.status == 2
        assert len(message.splitlines()) <= 2
        return message


@pytest.fixture
def steelyard(capsys, tmp_path, monkeypatch):
    """A function that runs a command in an empty directory. It splits strings at spaces, but not lists or paths."""
    monkeypatch.chdir(tmp_path)

    def run_command(*parts):
        arguments = []
        for part in parts:
            arguments += part.split() if isinstance(part, str) else part if isinstance(part, list) else [part]
        status = main(list(map(str, arguments)))
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def samples():
    """A source and a target in which both z and x given z differ."""
    rng = np.random.default_rng(1)

    def generate_sample(row_count, shift):
        z = rng.normal(shift, 1, row_count)
        columns = {"z": z, "x": rng.normal(0.5 * z + shift, 1), "w": rng.uniform(1, 3, row_count)}
        return pa.table(columns | {"event": 2**53 + 1 + np.arange(row_count)})

    return generate_sample(1500, 0.0), generate_sample(1200, 0.3)


@pytest.fixture
def files(samples, tmp_path):
    """The flags for `samples`, which are written to the test's directory."""
    pq.write_table(samples[0], tmp_path / "mc.parquet")
    pq.write_table(samples[1], tmp_path / "data.parquet")
    return "--source mc.parquet --target data.parquet --source-weight w --x x"


@pytest.fixture(scope="session")
def reweighter(samples):
    classifier = sy.HistogramClassifier(5)
    return sy.ConditionalReweighter("z", "x", stage1=classifier, stage2=classifier).fit(*samples, source_weight="w")


@pytest.fixture
def model(reweighter, files, tmp_path):
    reweighter.save(tmp_path / "model.steelyard")
    return "model.steelyard"
