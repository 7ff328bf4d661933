from pathlib import Path

import pyarrow.parquet as pq
import pytest


def read_north_fraction(directory):
    weights = pq.read_table(f"{directory}/weights.parquet")["weight"].to_numpy()
    return weights[::3].sum() / weights.sum()


@pytest.mark.parametrize(
    ("counts", "mark"),
    [
        ("region;n\nnorth;950\nsouth;12.400\neast;3.150\n", "."),
        ('region,n\nnorth,950\nsouth,"12,400"\neast,"3,150"\n', ","),
    ],
)
def test_digit_grouping_requires_thousands_flag_and_written_card_keeps_it(steelyard, counts, mark):
    Path("survey.csv").write_text("region\n" + "north\nsouth\neast\n" * 100)
    Path("counts.csv").write_text(counts)
    command = "fit --source survey.csv --target counts.csv --target-count n --replicas 0 -o out"
    assert f"--thousands {mark} reads it as 12400" in steelyard(command).get_error_message()
    assert steelyard(command, "--thousands", mark).status == 0
    assert steelyard("fit out/card.yml -o again").status == 0
    assert [read_north_fraction("out"), read_north_fraction("again")] == pytest.approx([950 / 16_500] * 2, rel=1e-5)
