"""Engram's token map, which gives one id to tokens that differ only in case, accents, Unicode form or white space."""

import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from narrows._hf.models.deepseek_v4._architecture import EngramSizes
from narrows.checkpoint._files import Files, refuse_lfs_pointer

TOKENIZER = "tokenizer.json"


def read_token_map(files: Files, sizes: EngramSizes, vocabulary: int) -> Tensor:
    """int64 `[vocabulary]`, with -1 for ids that the tokenizer lacks. Raises ValueError for another model's file."""
    if (path := files.find(TOKENIZER)) is None:
        raise ValueError(f"{files.lacks(TOKENIZER)}, from which Engram's token map is made")
    refuse_lfs_pointer(path)
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises the base class.
        raise ValueError(f"cannot read {TOKENIZER} of {files.name}: {error}") from error
    numbers: dict[str, int] = {}
    mapped = [numbers.setdefault(key, len(numbers)) for key in _keys(tokenizer)]
    # A wrong map would read wrong rows, and show in nothing but the answers.
    if len(numbers) != sizes.mapped_vocabulary:
        raise ValueError(
            f"{TOKENIZER} of {files.name} gives Engram {len(numbers)} different tokens, but "
            f"engram_compressed_vocab_size is {sizes.mapped_vocabulary}; it must be the model's own tokenizer"
        )
    return torch.tensor(mapped[:vocabulary] + [-1] * (vocabulary - len(mapped)), dtype=torch.int64, device="cpu")


def _keys(tokenizer: Tokenizer) -> list[str]:
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*steps, normalizers.Replace(Regex("[ \t\r\n]+"), " ")])
    # Python's own `strip` also takes some control characters for white space.
    strip = normalizers.Strip()

    def key(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # A part of a character.
            return str(tokenizer.id_to_token(token))
        folded: str = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded) or text

    return [key(token) for token in range(tokenizer.get_vocab_size(with_added_tokens=True))]
