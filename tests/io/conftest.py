import pyarrow as pa
import pytest

from tests.io.helpers import write_tables


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A function that writes a string verbatim, or a dict of columns in the format of the file name."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            write_tables(path, pa.table(content))
        return name

    return write_file
