"""Tables and a chart of recorded results, for `narrows bench --show` and for the docs."""

from . import pages as pages
from .summary import show as show
