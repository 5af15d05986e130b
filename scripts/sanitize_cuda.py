"""Runs the C++ tests' CUDA cases under compute-sanitizer. Fails on a finding, and on a kernel that no case launches."""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    tool: str
    cases: str  # As for --gtest_filter.
    shards: int
    # Matches the findings that docs/testing.md explains.
    explained: str = "(?!)"


_PRODUCT = r"void narrows::gemm::sm90::gemm_kernel<\(narrows::WeightFormat\)"
_RACE = r"Race reported between \w+ access at "
_UNWRITTEN = r"Uninitialized __global__ memory read.*\n.* at "
_READS_A_PRODUCT = r".*(::(activate|combine|low_rank|absorb)_kernel<|::FinishElement>)"
# racecheck takes long over large cases. Smaller ones reach the same kernels.
_LARGE = (
    "HopperKernels.*:Linear.*Reference*:Linear.Extreme*:Linear.Result*:Weight.Shards*:HopperMoe.Many*:"
    "HopperSparseMla.EveryPlan*:*InBounds*"
)
RUNS = [
    Run("racecheck", f"*cuda:-*PipelineWraps*:{_LARGE}", 9, f"{_RACE}.*::(sparse_mla|one_pass)_kernel<"),
    Run("racecheck", "*PipelineWraps*", 1, f"{_RACE}{_PRODUCT}[124],"),
    Run("initcheck", "*cuda", 3, f"{_UNWRITTEN}({_PRODUCT}4,|{_READS_A_PRODUCT})|[Ee]rror buffer overflow"),
    Run("memcheck", "*cuda", 3),
]


class Outcome(NamedTuple):
    tool: str
    passed: bool
    launched: set[str]


def output_of(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def findings_in(log: str) -> list[str]:
    """The tool's lines have a prefix, and an empty one ends a finding."""
    lines = re.findall(r"^={9} ?(?! ?COMPUTE-SANITIZER|.* SUMMARY: )(.*)$", log, re.MULTILINE)
    return [finding for finding in "\n".join(lines).split("\n\n") if finding.strip()]


def run_shard(tests: Path, run: Run, shard: int, log: Path) -> Outcome:
    command = ["compute-sanitizer", "--tool", run.tool, "--show-backtrace", "no", "--print-limit", "0"]
    if run.tool == "memcheck":
        command += ["--padding", "256"]  # Or else an overrun may land in the next tensor.
    settings = {"NARROWS_LOG_LAUNCHES": "1", "GTEST_TOTAL_SHARDS": str(run.shards), "GTEST_SHARD_INDEX": str(shard)}
    start = time.monotonic()
    with log.open("w") as file:
        command += [str(tests), f"--gtest_filter={run.cases}"]
        status = subprocess.run(command, env=os.environ | settings, stdout=file, stderr=subprocess.STDOUT).returncode
    text = log.read_text(errors="replace")
    findings = findings_in(text)
    new = [finding for finding in findings if not re.search(run.explained, finding)]
    report = f"{len(new)} new and {len(findings) - len(new)} explained findings, exit status {status}"
    print(f"{log}: {report}, {time.monotonic() - start:.0f} s", *new[:1], sep="\n", flush=True)
    return Outcome(run.tool, status == 0 and not new, set(re.findall(r"^launched (\S+)$", text, re.MULTILINE)))


def main() -> int:
    tools = sorted({run.tool for run in RUNS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path, help="narrows_tests")
    parser.add_argument("library", type=Path, help="the library of the same build, whose kernels must all be launched")
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--logs", type=Path, default=Path("build/sanitize-cuda"))
    options = parser.parse_args()

    options.logs.mkdir(parents=True, exist_ok=True)
    shards = [(run, shard) for run in RUNS if run.tool in options.tools for shard in range(run.shards)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = [
            pool.submit(run_shard, options.tests, run, shard, options.logs / f"{number}-{run.tool}.log")
            for number, (run, shard) in enumerate(shards)
        ]
        usage = output_of("cuobjdump", "--dump-resource-usage", options.library)
    outcomes = [future.result() for future in futures]
    kernels = set(re.findall(r"^ Function (\S+):$", usage, re.MULTILINE))
    passed = bool(kernels) and all(outcome.passed for outcome in outcomes)
    for tool in options.tools:
        missed = kernels.difference(*(outcome.launched for outcome in outcomes if outcome.tool == tool))
        if tool == "racecheck":  # It checks shared memory, of which these have none.
            missed = {name for name in missed if "for_each_kernel" not in name}
        print(f"{tool} missed {len(missed)} of {len(kernels)} kernels")
        for name in sorted(output_of("c++filt", text="\n".join(missed)).splitlines()):
            print("  never launched:", name)
        passed &= not missed
    print("PASSED" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
