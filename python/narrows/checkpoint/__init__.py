"""Reads and writes checkpoints. It goes by files and tensor names, and knows no model architecture."""
