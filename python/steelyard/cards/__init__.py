"""YAML cards, in steelyard's format or icenet's, and the commands that run them."""
