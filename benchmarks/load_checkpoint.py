"""Measures the time and the peak memory of writing and loading checkpoints on the CPU.

`python benchmarks/load_checkpoint.py LAYERS` generates a Llama of that depth in a temporary folder, which takes about
200 MB of disk a layer. Each step runs in a process of its own, whose memory after the imports is the baseline.
"""

import json
import multiprocessing
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

import narrows
from narrows.cli import main as command


def generate(folder: Path, layers: int) -> None:
    """A bfloat16 checkpoint with a shard for each layer, all of which hold the same random numbers."""
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, vocab_size=8192, num_hidden_layers=1)
    tensors = LlamaForCausalLM(config).bfloat16().state_dict()
    config.update({"num_hidden_layers": layers, "dtype": torch.bfloat16})
    config.save_pretrained(folder)
    weight_map: dict[str, str] = {}
    for layer in range(layers):
        shard = {name.replace(".0.", f".{layer}."): t for name, t in tensors.items() if ".0." in name or layer == 0}
        save_file(shard, folder / f"{layer}.safetensors")
        weight_map |= dict.fromkeys(shard, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def report(title: str, step: Callable[[], object]) -> None:
    logging.disable_progress_bar()
    baseline, start, cpu_start = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    model = step()
    seconds = f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu_start:.1f} s of CPU time)"
    peak = megabytes("VmHWM") - baseline
    size = f", model {model.get_memory_footprint() / 1e6:.0f} MB" if isinstance(model, LlamaForCausalLM) else ""
    print(f"{title}: {seconds}, peak {peak:.0f} MB above a baseline of {baseline:.0f} MB{size}", flush=True)


def measure(title: str, step: Callable[[], object]) -> None:
    process = multiprocessing.get_context("spawn").Process(target=report, args=(title, step))
    process.start()
    process.join()


def main(layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "float"), Path(folder, "quantized")
        generate(source, layers)
        load = partial(narrows.load_model, device="cpu")
        measure("load_model of bfloat16 as w8a8_dynamic", partial(load, source, scheme="w8a8_dynamic"))
        for scheme, layout in (("w8a8_dynamic", "compressed-tensors"), ("w4a8_dynamic", "msmodelslim")):
            arguments = ["quantize", str(source), str(out), "--scheme", scheme, "--format", layout, "--device", "cpu"]
            measure(f"narrows quantize to {scheme} in {layout}", partial(command, arguments))
            measure(f"load_model of {scheme} in {layout}", partial(load, out))
            shutil.rmtree(out)


if __name__ == "__main__":
    main(int(sys.argv[1]))
