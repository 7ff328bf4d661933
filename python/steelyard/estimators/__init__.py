"""The two reweighters."""
