"""The weight files that a card writes for its source."""

import pyarrow as pa
import pyarrow.parquet as pq

import steelyard as sy
from steelyard.io.text import TextFile

OPTIONS = {"source": "mc_?.csv", "target": "data.parquet", "x": ["x"], "classifier": "histogram", "replicas": 0}


def write_samples(write, rng, last_line=""):
    write("data.parquet", {"x": rng.normal(0.2, 1, 600)})
    for name, ending in (("mc_1.csv", ""), ("mc_2.csv", last_line)):
        write(name, "x,n\n" + "".join(f"{x},1\n" for x in rng.normal(0, 1, 300)) + ending)


def test_friends_need_no_additional_pass(write, rng, monkeypatch):
    write_samples(write, rng)
    read_batches, paths = TextFile.read_batches, []

    def record_read(self, columns):
        paths.append(self.path)
        return read_batches(self, columns)

    monkeypatch.setattr(TextFile, "read_batches", record_read)
    sy.run_card(None, "without", **OPTIONS)
    expected = paths.copy()
    paths.clear()
    sy.run_card(None, "with", friends="parquet", **OPTIONS)
    assert paths == expected != []


def test_friends_match_combined_file_after_empty_row(write, rng):
    write_samples(write, rng, last_line=",\n")
    sy.run_card(None, "out", friends="parquet", **OPTIONS)
    combined = pq.read_table("out/weights.parquet")
    friends = pa.concat_tables(pq.read_table(f"out/friends/mc_{index}.parquet") for index in (1, 2))
    assert combined["selected"].to_pylist() == [True] * 600 + [False]
    assert friends.drop_columns("ratio") == combined.drop_columns("ratio")  # the empty row's ratio is NaN
