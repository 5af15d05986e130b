"""Decoding from a static cache."""
