"""Adapters for particular architectures."""
