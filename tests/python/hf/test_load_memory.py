"""The memory that a load leaves resident."""

import resource
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import narrows
from narrows.checkpoint import _heap


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.skipif(_heap._malloc_trim is None, reason="only glibc keeps and trims its heap so")
def test_the_parts_of_fused_weights_are_given_back(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 64, "num_hidden_layers": 8}
    LlamaForCausalLM(LlamaConfig(**sizes)).to(torch.bfloat16).save_pretrained(tmp_path)
    monkeypatch.setattr(_heap, "_SECONDS_BETWEEN_TRIMS", 0)
    model = narrows.load_model(tmp_path, scheme="w8a8_dynamic", device="cpu")
    loaded = resident_bytes()
    _heap.release_freed_memory()
    assert loaded - resident_bytes() < 0.1 * model.get_memory_footprint()
