"""Plug-ins for other programs, which find them by their entry points."""
