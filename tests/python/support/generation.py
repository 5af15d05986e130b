"""Runs the generator of `narrows generate`, and keeps what it computed."""

from types import SimpleNamespace
from unittest import mock

import torch
from transformers import DynamicCache

from narrows._hf.generation import _generate


def generate(generator, ids, new_tokens, **options):
    """The whole `sequence`, the `logits` of each new token, and whether the cache `is_static`."""
    tokens, logits, check = [], [], _generate.check_finite

    def record(model, step_logits):
        logits.append(step_logits.float().clone())
        check(model, step_logits)

    streamer = SimpleNamespace(put=lambda value: tokens.append(value.flatten()), end=lambda: None)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with torch.inference_mode(), mock.patch.object(_generate, "check_finite", record):
        is_static = generator.prepare(inputs, new_tokens)
        generator.generate(inputs, streamer, max_new_tokens=new_tokens, **{"do_sample": False} | options)
    sequence = torch.cat(tokens)[None].to(ids.device)
    return SimpleNamespace(sequence=sequence, logits=torch.cat(logits), is_static=is_static)


class RoundingCache(DynamicCache):
    """Rounds keys and values as the cache of the C++ blocks does."""

    def __init__(self, dtype):
        super().__init__()
        self.rounded_to = dtype

    def update(self, keys, values, *rest, **options):
        return super().update(*(each.to(self.rounded_to).float() for each in (keys, values)), *rest, **options)
