"""Ratios to a target that is known exactly. They are solved for, so they need no folds and no classifier."""
