"""Quantizes a model with the help of its activations on a text. See docs/calibration.md."""
