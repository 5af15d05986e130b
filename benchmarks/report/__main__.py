"""`python -m benchmarks.report` brings the docs' tables and chart up to date with benchmarks/h100.json."""

from .pages import write_all

write_all()
