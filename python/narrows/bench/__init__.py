"""`narrows bench`: each operator's time beside its peers' and beside the hardware's floor. No public API."""

from narrows.bench._peers import with_peers as with_peers
from narrows.bench._runner import run as run
from narrows.bench._summary import show as show
