"""Application of a model to files: weight columns for each batch, output files and checkpoints."""
