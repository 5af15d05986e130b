"""`python -m benchmarks.report` brings the docs' tables and chart up to date with the results in benchmarks/."""

from .pages import write_all

write_all()
