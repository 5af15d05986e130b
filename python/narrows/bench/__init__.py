"""`narrows bench`: each operator's time beside its baselines' and beside the roofline. No public API."""

from narrows.bench._baselines import with_baselines as with_baselines
from narrows.bench._checkout import show as show
from narrows.bench._runner import run as run
