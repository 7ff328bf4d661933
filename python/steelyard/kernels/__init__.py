"""Typed wrappers over the C++ core."""
