"""Matches a checkpoint's regular expressions against names, within a time limit.

An expression such as `(.*.*)*x` takes exponential time, and Python's `re` has no timeout. The `regex` package has one
for matching but none for compiling, where it unrolls repeats. So the work is done in a process that can be killed.
"""

import json
import subprocess
import sys
from collections.abc import Sequence

# Processor time for all the expressions together. Real ones take about a microsecond for each name.
_SECONDS = 1.0
_SECONDS_PER_NAME = 250e-6
# Prints a line for each expression, with the numbers of the names that it matches. The timer's signal is fatal.
_PROGRAM = """
import json, re, signal, sys
expressions, names, seconds = json.load(sys.stdin)
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, seconds)
for expression in expressions:
    match = re.compile(expression).match
    print(*(index for index, name in enumerate(names) if match(name)), flush=True)
"""


def match_expressions(expressions: Sequence[str], names: Sequence[str]) -> dict[str, set[str]]:
    """The names whose start each expression matches."""
    if not expressions:
        return {}
    seconds = _SECONDS + _SECONDS_PER_NAME * len(names)
    task = json.dumps([expressions, names, seconds])
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM]
    done = subprocess.run(command, input=task, capture_output=True, text=True, check=False)
    lines = done.stdout.split("\n")[:-1]
    if len(lines) < len(expressions):
        failed = repr(expressions[len(lines)][:200])
        if done.returncode < 0:
            raise ValueError(f"quantization_config has the expression {failed}, which ran past {seconds:.0f} s")
        reason = done.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"quantization_config has the invalid expression {failed}: {reason}")
    return {text: {names[int(index)] for index in line.split()} for text, line in zip(expressions, lines, strict=True)}
