"""Runs the C++ tests' CUDA cases under compute-sanitizer. Fails on a finding, and on a kernel that no case launches."""

import argparse
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parents[1] / "src"


class Race(NamedTuple):
    """Accesses that racecheck reports, and that docs/testing.md explains.

    Each is a file under src/ and part of its line's text, where $ is the line's end. So an entry ends when its
    line changes.
    """

    tests: str  # Matches the names of the tests that may report it.
    writes: tuple[str, ...]
    others: tuple[str, ...]


_BULK_LOAD = 'cuda/sm90/tma.cuh: "l"(from), "r"(bytes), "r"(done.address)'
_STORE_FLOAT = 'cuda/shared_memory.cuh: volatile("st.shared.f32'
_STORE_VECTOR = 'cuda/shared_memory.cuh: "r"(words.w)$'
_FORMATS, _MLA, _HC = "kernels/gemm/sm90/formats", "ops/sparse_mla/sm90", "ops/hyper_connections"
_WIDEN = "kernels/gemm/cuda/widen.cuh"
RACES = [
    Race(
        "PipelineWraps",
        (_BULK_LOAD, _STORE_FLOAT),
        (
            f"{_FORMATS}/thread_rows.cuh: codes[i] = *",
            f"{_FORMATS}/thread_rows.cuh: return *reinterpret_cast<const Scale*>(",
            "kernels/gemm/cuda/weight_fragments.cuh: const uint4 words = own[",
            'cuda/mma_sync.cuh: : "r"(address)$',
            f"{_WIDEN}: stored_scales_ = *",
            f"{_WIDEN}: stored_zero_points_ = *",
            "kernels/gemm/cuda/widen_int4.cuh: const uint32_t scale = *",
            "kernels/gemm/cuda/widen_int4.cuh: const uint32_t zero_point =",
            f"{_WIDEN}: bytes_ = *",
            f"{_WIDEN}: const uint32_t bytes = *",
            f"{_FORMATS}/fp8_block.cuh: weight_scale = scales[",
            f"{_FORMATS}/fp8_block.cuh: pair = reinterpret_cast<const float2*>(scales)[",
        ),
    ),
    Race(
        "SparseMla",
        (
            f"{_MLA}/scheduler_warp.cuh: descriptor.tokens[",
            f"{_MLA}/scheduler_warp.cuh: descriptor.scale_offsets[",
            f"{_MLA}/scheduler_warp.cuh: acquire_descriptor().header.flags =",
            f"{_MLA}/softmax.cuh: descriptor.normalize[head] =",
        ),
        (
            f"{_MLA}/producer.cuh: descriptor().tokens[token_of(i)",
            f"{_MLA}/producer.cuh: descriptor.tokens[",
            f"{_MLA}/producer.cuh: descriptor.scale_offsets[",
            f"{_MLA}/producer.cuh: descriptor.header.flags",
            f"{_MLA}/pipeline.cuh: header = descriptor().header",
            f"{_MLA}/mma_h64.cuh: factors[h64_head(0)]",
            f"{_MLA}/softmax_swap_ab.cuh: const float2 pair = *",
        ),
    ),
    Race("SparseMla", (_STORE_VECTOR,), (_STORE_VECTOR,)),
    Race(
        "HyperConnections",
        (f"{_HC}/cuda/accumulator.cuh: out[4 * i] =", f"{_HC}/cuda/accumulator.cuh: out[kMixes / 2] ="),
        (f"{_HC}/sm90.cu: (&partial[tile_token][first])",),
    ),
]


class Run(NamedTuple):
    tool: str
    cases: str  # As for --gtest_filter.
    shards: int
    family: str = ""  # As for NARROWS_GPU_FAMILY.


# initcheck's findings that docs/testing.md explains. Weight format 4 is fp8_block, and a stream-K flag has 8 bytes.
_UNWRITTEN = re.compile(
    r"Uninitialized __global__ memory read.*\n.* at .*"
    r"(sm90::gemm_kernel<\(narrows::WeightFormat\)4,|::(activate|combine|low_rank|absorb)_kernel<|::FinishElement>)"
    r"|Uninitialized __global__ memory read of size 8\b.*\n.* at .*sm[89]0::gemm_kernel<"
    r"|[Ee]rror buffer overflow"
)
# racecheck takes long over large cases. Smaller ones reach the same kernels.
_LARGE = (
    "HopperKernels.*:Sm80Kernels.*:Sm80Moe.*:Linear.*Reference*:Linear.Extreme*:Linear.Result*:Weight.Shards*:HopperMoe.Many*:"
    "*SparseMla.EveryPlan*:*SparseMla.FewSplits*:*InBounds*"
)
RUNS = [Run("racecheck", f"*cuda:-{_LARGE}", 10), Run("initcheck", "*cuda", 3), Run("memcheck", "*cuda", 3)]
# The experts' GEMV follows the GPU's family, so Hopper's own never launches its mma.sync kernels for FP8.
RUNS += [Run(run.tool, "*GpuMoe.Gemv*", 1, "sm80") for run in RUNS]


class Outcome(NamedTuple):
    tool: str
    passed: bool
    launched: set[str]


def output_of(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def findings_in(log: str) -> Iterator[tuple[str, str]]:
    """Each with the test that was running. The tool's lines have a prefix, and an empty one ends a finding."""
    for part in log.split("[ RUN      ] "):
        lines = re.findall(r"^={9} ?(?! ?COMPUTE-SANITIZER|.* SUMMARY: )(.*)$", part, re.MULTILINE)
        yield from ((part.partition("\n")[0], text) for text in "\n".join(lines).split("\n\n") if text.strip())


@functools.cache
def places(site: str) -> set[str]:
    """The lines that an access in RACES stands for, as racecheck names them."""
    name, text = site.split(": ", 1)
    lines = (SOURCES / name).read_text(encoding="utf-8").splitlines()
    return {f"{Path(name).name}:{number}" for number, line in enumerate(lines, 1) if text in f"{line}$"}


def is_explained_race(test: str, finding: str) -> bool:
    """A finding pairs its first access with each of the others, and every pair must be known."""
    accesses = [re.search(r" access at .* in (\S+:\d+)", line) for line in finding.strip().splitlines()]
    if len(accesses) < 2 or not all(accesses):
        return False
    first, *others = (access[1] for access in accesses if access)
    known = {
        frozenset((write, other))
        for race in RACES
        if re.search(race.tests, test)
        for write in set().union(*map(places, race.writes))
        for other in set().union(*map(places, race.others))
    }
    return all(frozenset((first, other)) in known for other in others)


def is_explained(tool: str, test: str, finding: str) -> bool:
    if tool == "racecheck":
        return is_explained_race(test, finding)
    return tool == "initcheck" and _UNWRITTEN.search(finding) is not None


def run_shard(tests: Path, run: Run, shard: int, log: Path) -> Outcome:
    command = ["compute-sanitizer", "--tool", run.tool, "--show-backtrace", "no", "--print-limit", "0"]
    if run.tool == "memcheck":
        command += ["--padding", "256"]  # Or else an overrun may land in the next tensor.
    settings = {"NARROWS_LOG_LAUNCHES": "1", "GTEST_TOTAL_SHARDS": str(run.shards), "GTEST_SHARD_INDEX": str(shard)}
    if run.family:
        settings["NARROWS_GPU_FAMILY"] = run.family
    start = time.monotonic()
    with log.open("w") as file:
        command += [str(tests), f"--gtest_filter={run.cases}"]
        status = subprocess.run(command, env=os.environ | settings, stdout=file, stderr=subprocess.STDOUT).returncode
    text = log.read_text(errors="replace")
    findings = list(findings_in(text))
    new = [f"{test}: {finding}" for test, finding in findings if not is_explained(run.tool, test, finding)]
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
            missed = {name for name in missed if not re.search("for_each_kernel|3mla.*combine_kernel", name)}
        print(f"{tool} missed {len(missed)} of {len(kernels)} kernels")
        for name in sorted(output_of("c++filt", text="\n".join(missed)).splitlines()):
            print("  never launched:", name)
        passed &= not missed
    print("PASSED" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
