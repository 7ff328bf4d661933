"""No file of a run holds a URL's credentials, or text that a spreadsheet would run."""

import csv
import shutil
from pathlib import Path

import pytest

import steelyard as sy
from tests.io.test_urls import SECRET, Forbidden, Ranges, add_credentials, serve  # noqa: F401


class RequiresToken(Ranges):
    def parse_request(self):
        return super().parse_request() and (SECRET in self.path or self.send_error(403))


def test_outputs_contain_no_credentials(steelyard, files, serve, caplog):  # noqa: F811
    caplog.set_level("DEBUG", "steelyard")
    server = serve(RequiresToken)
    source, target = (add_credentials(f"{server}/{name}.parquet") for name in ("mc", "data"))
    validation = {"other": {"source": target, "target": source}}
    options = {"x": ["x"], "classifier": "histogram", "friends": "csv", "validation": validation}
    run = sy.run_card(None, "out", source=source, target=sy.Dataset(target), **options)
    assert SECRET not in f"{run} {run.settings} {run.settings!r} {caplog.text}"
    written = {path.name: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert [name for name, content in written.items() if SECRET.encode() in content] == []
    assert b"mc.parquet?token=REDACTED" in written["card.yml"]
    assert b"mc.parquet?token=REDACTED" in written["index.csv"]
    with pytest.raises(ValueError, match="give the complete URL again"):
        sy.run_card("out/card.yml", "again")
    again = sy.run_card("out/card.yml", "again", source=source, target=target, set={"validation": validation})
    assert Path(again.folder, "weights.parquet").read_bytes() == written["weights.parquet"]


@pytest.mark.parametrize(
    "command",
    [
        "fit --source {url} --target data.parquet -o out",
        "fit {url} -o out",
        "apply {url} mc.parquet -o out.parquet",
        "fit --source mc.parquet --target data.parquet -o out --unknown={url}",
    ],
)
def test_command_line_errors_contain_no_credentials(steelyard, files, serve, command):  # noqa: F811
    url = add_credentials(f"{serve(Forbidden)}/mc.parquet")
    message = steelyard(command.format(url=url)).get_error_message()
    assert "mc.parquet?token=REDACTED" in message
    assert SECRET not in message


@pytest.mark.parametrize("name", ["=HYPERLINK(1)", "+cmd", "-cmd", "@SUM(1)"])
def test_dataset_name_is_escaped_in_every_csv(steelyard, files, name):
    shutil.copy("mc.parquet", "more.parquet")
    source = [sy.Dataset("mc.parquet", name=name), sy.Dataset("more.parquet", name="more")]
    sy.run_card(None, "out", source=source, target="data.parquet", x=["x"], classifier="histogram", friends="csv")
    with Path("out/friends/index.csv").open(newline="") as stream:
        entry = next(csv.DictReader(stream))
    with Path("out", entry["friend"]).open(newline="") as stream:
        row = next(csv.DictReader(stream))
    assert entry["dataset"] == row["dataset"] == f"'{name}"
