"""Compares the C++ decode step with transformers, and that with itself on another instruction set."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import narrows
from narrows._hf.generation._generate import make_decoder

PROMPT, STEPS, PASSAGE_CHARACTERS = 16, 200, 2000
CACHE_TYPES = (torch.float16, torch.float32)


def load(name: str) -> Any:
    return narrows.load_model(name, scheme="w8a8_dynamic", device="cpu", dtype=torch.float32)


@torch.inference_mode()
def transformers_pass(model: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The head's inputs, with keys and values rounded to `dtype`."""
    cache: Any = transformers.DynamicCache()
    update = cache.update
    cache.update = lambda keys, values, *rest: update(keys.to(dtype).float(), values.to(dtype).float(), *rest)
    hidden: Tensor = model.get_decoder()(ids, past_key_values=cache).last_hidden_state
    return hidden[0, PROMPT:]


def all_passes(name: str, passages: list[Tensor]) -> list[list[Tensor]]:
    model = load(name)
    return [[transformers_pass(model, ids, dtype) for dtype in CACHE_TYPES] for ids in passages]


@torch.inference_mode()
def step_logits(model: Any, ids: Tensor) -> Tensor:
    decoder, logits = make_decoder(model, 1, STEPS // 2), []
    decoder.prefill(ids[:, :PROMPT])
    for position in range(PROMPT, ids.shape[1]):
        if position == decoder.length:
            decoder.grow(2 * position)
        decoder.tokens.copy_(ids[:, position, None])
        decoder.position.fill_(position)
        logits.append(decoder.step())
    return torch.cat(logits)


@torch.inference_mode()
def distances(model: Any, ids: Tensor, portable: list[Tensor]) -> Tensor:
    """For each cache type, from the steps and from the portable pass."""
    steps, rows = step_logits(model, ids), []
    for dtype, other in zip(CACHE_TYPES, portable, strict=True):
        want = model.lm_head(transformers_pass(model, ids, dtype))
        rows.append([float((got - want).norm() / want.norm()) for got in (steps, model.lm_head(other))])
    return torch.tensor(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--passages", type=int, default=8)
    arguments = parser.parse_args()
    text, tokenizer = arguments.text.read_text("utf-8"), transformers.AutoTokenizer.from_pretrained(arguments.model)
    starts = [i * len(text) // arguments.passages for i in range(arguments.passages)]
    passages = [torch.tensor([tokenizer.encode(text[i : i + PASSAGE_CHARACTERS])[: PROMPT + STEPS]]) for i in starts]
    model = load(arguments.model)
    step_logits(model, passages[0][:, : PROMPT + 1])  # This process has now chosen its instruction sets.
    os.environ.update(ATEN_CPU_CAPABILITY="default", NARROWS_CPU_ISA="portable")
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        portable = other.submit(all_passes, arguments.model, passages).result()
    table = torch.stack([distances(model, *each) for each in zip(passages, portable, strict=True)])
    for dtype, (steps, itself) in zip(CACHE_TYPES, table.permute(1, 2, 0), strict=True):
        error = (steps - itself).std() / len(steps) ** 0.5
        print(f"{dtype}: steps {steps.mean():.4f}, itself {itself.mean():.4f}, standard error of the gap {error:.4f}")


if __name__ == "__main__":
    main()
