"""Print the seconds that a full report takes, with its text, page and JSON. Release 0.1.0 runs this too.

python -m bench.full_report DIRECTORY ROWS
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import steelyard as sy
from bench.machine import measure_best_time
from bench.reference.problems import PROBLEMS

TRAINING_ROWS = 5_000


def time_full_report(directory, n_rows):
    """Time a report on an underfitted ratio, which has mismodeled regions both before and after reweighting."""
    problem, rng = PROBLEMS["detector"], np.random.default_rng(0)
    samples = [problem.sample(label, n_rows, rng) for label in (0, 1)]
    z, x = np.split(np.arange(samples[0].shape[1]), [problem.n_z])
    classifier = make_pipeline(StandardScaler(), LogisticRegression())
    reweighter = sy.ConditionalReweighter(z.tolist(), x.tolist(), stage1=classifier, stage2=classifier)
    reweighter.fit(*(rows[:TRAINING_ROWS] for rows in samples))

    def write_report():
        report = reweighter.report(*samples)
        report.to_html(directory / "report.html")
        report.to_json(directory / "report.json")
        return str(report)

    text, duration = measure_best_time(write_report, 2)
    assert text.startswith("Verdict: ")
    return duration


if __name__ == "__main__":
    print(time_full_report(Path(sys.argv[1]), int(sys.argv[2])))
