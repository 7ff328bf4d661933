"""Export a model for frameworks that do not run steelyard."""
