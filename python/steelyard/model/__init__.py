"""A fitted ratio as arrays: converted from classifiers, evaluated, saved and exported."""
