"""The tokenizer that the commands and calibration load."""

import pickle

import huggingface_hub
import pytest
import transformers
from support.checkpoints import edit_json
from support.cli import TEMPLATE, save
from support.tiny_models import byte_tokenizer, tiny_model
from transformers.models.auto import tokenization_auto

import narrows
from narrows._hf.calibration._in_memory import _load_tokenizer
from narrows._hf.loading._config import read_config
from narrows._hf.loading._origin import origin_of
from narrows._hf.loading._tokenizer import load_tokenizer
from narrows.checkpoint._files import Files
from narrows.checkpoint._read import Checkpoint

TEXT = "How are you?\n'The' end"


def load(folder):
    files = Files(folder)
    return load_tokenizer(files, read_config(Checkpoint(files)))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_byte_level_vocabulary_under_llamas_class_keeps_its_spaces(tmp_path, family):
    save(tmp_path, tiny_model(family, num_hidden_layers=1), chat_template=TEMPLATE)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = load(tmp_path)
    assert tokenizer.encode(TEXT) == byte_tokenizer().encode(TEXT)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.chat_template == TEMPLATE


def test_a_sentencepiece_vocabulary_keeps_llamas_class(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    vocabulary = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b"])}
    transformers.LlamaTokenizer(vocabulary).save_pretrained(tmp_path)
    assert type(load(tmp_path)) is transformers.LlamaTokenizer


@pytest.mark.parametrize(
    ("template", "starts"),
    [
        ("{{ bos_token }}" + TEMPLATE, True),
        (TEMPLATE, False),
        (TEMPLATE.replace("[", "<s>["), False),
        ("{{ raise_exception('no') }}", False),
    ],
)
def test_plain_text_gets_a_start_token_that_only_the_template_adds(tmp_path, template, starts):
    tokenizer = load(save(tmp_path, tiny_model(num_hidden_layers=1), chat_template=template))
    assert tokenizer.encode(TEXT) == [tokenizer.bos_token_id] * starts + byte_tokenizer().encode(TEXT)


def test_mistral_common_does_not_take_the_chat_template_away(tmp_path, monkeypatch):
    save(tmp_path, tiny_model("mistral", num_hidden_layers=1), chat_template=TEMPLATE)
    (tmp_path / "tekken.json").write_text("{}")
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    assert load(tmp_path).chat_template == TEMPLATE


def test_mistrals_corrected_expression_applies_where_it_is_stored(tmp_path):
    save(tmp_path, tiny_model("mistral", num_hidden_layers=1))
    edit_json(tmp_path / "config.json", transformers_version="4.50.0")
    edit_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=True)
    # transformers takes no smaller vocabulary for Mistral's.
    vocabulary = byte_tokenizer().get_vocab() | {str(index): index for index in range(258, 2**17)}
    edit_json(tmp_path / "tokenizer.json", model={"type": "BPE", "vocab": vocabulary, "merges": []})
    tokenizers = (load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path), byte_tokenizer())
    got, want, plain = (each.backend_tokenizer.pre_tokenizer.pre_tokenize_str("camelCase 123") for each in tokenizers)
    assert got == want != plain


def test_calibration_takes_the_tokenizer_of_the_models_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--narrows--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit in (("main", "0" * 40), ("v2", "1" * 40)):
        save(repository / "snapshots" / commit / "part", tiny_model(num_hidden_layers=1), chat_template=revision)
        (repository / "refs" / revision).write_text(commit)
    options = {"revision": "v2", "subfolder": "part", "cache_dir": tmp_path, "token": "hf_secret"}
    model = narrows.load_model("narrows/tiny", device="cpu", **options)
    assert _load_tokenizer(model).chat_template == "v2"
    assert b"hf_secret" not in pickle.dumps(origin_of(model))


def test_a_quantized_copy_keeps_its_spaces_in_other_programs(run, tmp_path):
    source, out = save(tmp_path / "float", tiny_model()), tmp_path / "int8"
    edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert run("quantize", source, out, "--scheme", "w8a8_dynamic", "--device", "cpu")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(out).encode("a b") == byte_tokenizer().encode("a b")


def test_calibration_finds_a_tokenizer_above_the_models_subfolder(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "checkpoint-500")
    byte_tokenizer(chat_template=TEMPLATE).save_pretrained(tmp_path)
    model = narrows.load_model(tmp_path, subfolder="checkpoint-500", device="cpu")
    assert _load_tokenizer(model).chat_template == TEMPLATE
