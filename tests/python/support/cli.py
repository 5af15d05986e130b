"""What the tests of commands share."""

import re

from support.tiny_models import byte_tokenizer

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[bot]' if add_generation_prompt }}"


def save(folder, model, **tokenizer_options):
    """With a tokenizer, and with no token that would end an answer early."""
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    byte_tokenizer(**tokenizer_options).save_pretrained(folder)
    return folder


def assert_refused(result, message):
    status, out, err = result
    assert status != 0
    assert out == ""
    assert re.fullmatch(f"narrows: error: .*{message}.*\n", err)
