"""Trained models from the Hugging Face Hub. `pytest -m "not hub"` leaves these out."""

import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from support.checkpoints import library_model, linear_weights, same_weights
from support.simulation import first_tokens, perplexity, simulated
from support.tiny_models import SCHEMES, relative_error

import narrows
from narrows.cli import main

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[3]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_answers_sensibly(capsys, device):
    command = ["generate", SMOLLM2, "What is the capital of France?", "--scheme", "w8a8_dynamic", "--device", device]
    assert main(command) == 0
    assert "Paris" in capsys.readouterr().out


def test_the_readme_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("scheme", SCHEMES)
def test_smollm2_perplexity_follows_a_torch_simulation(scheme):
    ids = first_tokens(SMOLLM2, ROOT / "LICENSE", 1024)
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model = narrows.load_model(SMOLLM2, scheme=scheme, dtype=torch.float32, device="cpu")
    assert perplexity(model, ids) == pytest.approx(perplexity(simulated(reference, scheme), ids), rel=0.02)


@pytest.mark.parametrize(
    ("format", "scheme"),
    [
        *(("compressed-tensors", scheme) for scheme in SCHEMES),
        *(("msmodelslim", scheme) for scheme in ("w8a8_dynamic", "w4a8_dynamic", "fp8_per_channel")),
    ],
)
def test_smollm2_survives_a_checkpoint(format, scheme):
    model = narrows.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2), scheme)
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/out"
        assert main(["quantize", SMOLLM2, out, "--scheme", scheme, "--format", format]) == 0
        loaded = narrows.load_model(out, device="cpu")
        theirs = library_model(out) if format == "compressed-tensors" else None
    # That format stores the product of W4A8's two scales.
    assert same_weights(loaded, model) or (format, scheme) == ("compressed-tensors", "w4a8_dynamic")
    for name, weight in linear_weights(model).items() if theirs else ():
        ours, real = loaded.get_submodule(name).weight, weight.dequantize()
        assert torch.equal(ours.unpack()["values"].view(torch.int8), weight.unpack()["values"].view(torch.int8))
        assert relative_error(ours.dequantize(), real) <= 1e-6
        assert relative_error(theirs.get_submodule(name).weight, real) <= 1e-6
