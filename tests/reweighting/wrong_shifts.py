"""Give a fit's variations a known error."""

import numpy as np

from steelyard.reweighting import pipeline


def scale_shifts(monkeypatch, scale):
    """Multiply the shifts of later fits by `scale`. For a histogram classifier they are the whole variation."""
    solve_variations = pipeline.solve_variations

    def solve_scaled_variations(*arguments):
        alternatives, shifts = solve_variations(*arguments)
        return alternatives, [shift.mix_outputs(scale * np.eye(shift.output_count)) for shift in shifts]

    monkeypatch.setattr(pipeline, "solve_variations", solve_scaled_variations)
