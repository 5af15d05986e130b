"""The commands on models that also take images."""

import json

import pytest
import torch
import transformers
from PIL import Image
from support.checkpoints import stored_tensors
from support.cli import assert_refused, save
from support.tiny_models import byte_tokenizer, tiny_model

from narrows.cli._images import read_image

TEXT = {"vocab_size": 270, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8, "initializer_range": 0.2}
SQUARE = {"height": 16, "width": 16}


def template(image):
    return (
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endfor %}[bot]"
    )


def llava():
    tokenizer = byte_tokenizer(extra_special_tokens={"image_token": "<image>"})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template("<image>"), **options)
    config = transformers.LlavaConfig(
        text_config=TEXT, vision_config=VISION, image_token_index=tokenizer.image_token_id, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(config), processor


def gemma3():
    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer, images = byte_tokenizer(extra_special_tokens=tokens), transformers.Gemma3ImageProcessor(size=SQUARE)
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template("<boi>"), image_seq_length=4)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    text = TEXT | {"sliding_window": 8, "tie_word_embeddings": False}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, tie_word_embeddings=False, **ids
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model, processor


def qwen3_vl():
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokens = {f"{name}_token": f"<|{token}|>" for name, token in names.items()}
    tokenizer = byte_tokenizer(extra_special_tokens=tokens)
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    chat = template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), chat)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 16, "patch_size": 4, "deepstack_visual_indexes": [0]}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    config = transformers.Qwen3VLConfig(text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, **ids)
    return transformers.Qwen3VLForConditionalGeneration(config), processor


@pytest.fixture(params=[llava, gemma3, qwen3_vl])
def parts(request, tmp_path):
    """A model and its processor, which are also saved in the folder `model`."""
    model, processor = request.param()
    model.generation_config.eos_token_id = None
    for part in (model.eval(), processor):
        part.save_pretrained(tmp_path / "model")
    return model, processor


def noise(path):
    Image.fromarray(torch.randint(256, (16, 24, 3), dtype=torch.uint8).numpy()).save(path)
    return path


def test_generate_answers_as_transformers_does(run, parts, tmp_path, device):
    (model, processor), answers = parts, set()
    for files in ([], [noise(tmp_path / "a.png")], [noise(tmp_path / "b.png"), noise(tmp_path / "c.png")]):
        content = [*({"type": "image", "path": str(file)} for file in files), {"type": "text", "text": "Hi"}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options).to(device)
        tokens = model.to(device).generate(**inputs, max_new_tokens=10)[0, inputs.input_ids.shape[1] :]
        answers.add(want := processor.decode(tokens, skip_special_tokens=True) + "\n")
        arguments = [part for file in files for part in ("--image", file)]
        arguments += ["--max-new-tokens", 10, "--device", device, "--no-compile"]
        assert run("generate", tmp_path / "model", "Hi", *arguments)[:2] == (0, want)
    assert len(answers) == 3


@pytest.mark.usefixtures("parts")
def test_a_quantized_copy_keeps_its_tower_and_its_processor(run, tmp_path):
    source, out, scheme = tmp_path / "model", tmp_path / "out", ["--scheme", "w8a8_dynamic"]
    assert run("quantize", source, out, *scheme)[0] == 0
    assert {path.name for path in out.iterdir()} == {path.name for path in source.iterdir()}
    assert stored_tensors(source).keys() <= stored_tensors(out).keys()
    status, text, _ = run("inspect", out, "--json")
    assert (status, json.loads(text)["problems"]) == (0, [])
    prompt = ["Hi", "--image", noise(tmp_path / "a.png"), "--max-new-tokens", 6]
    assert run("generate", out, *prompt)[:2] == (0, run("generate", source, *prompt, *scheme)[1])


def test_perplexity_scores_the_text_decoder(run, parts, tmp_path):
    (model, processor), text = parts, "Boats pass the narrows. " * 2
    (tmp_path / "text.txt").write_text(text)
    ids = processor.tokenizer(text, return_tensors="pt").input_ids
    want = torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:]).exp().item()
    out = run("perplexity", tmp_path / "model", tmp_path / "text.txt", "--scheme", "w8a8_dynamic")[1]
    stored, quantized = (float(line.split()[1]) for line in out.splitlines()[2:])
    assert stored == pytest.approx(want, rel=1e-3)
    assert stored != quantized == pytest.approx(want, rel=0.1)


def test_an_image_that_cannot_reach_the_model_is_refused(run, tmp_path):
    image = ["Hi", "--image", noise(tmp_path / "a.png")]
    assert_refused(run("generate", save(tmp_path / "text", tiny_model()), *image), "takes no images")
    model, processor = llava()
    processor.chat_template = template("")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "llava")
    assert_refused(run("generate", tmp_path / "llava", *image), "needs <image> where an image goes")


def test_an_image_reads_as_a_viewer_shows_it(tmp_path):
    gray, path = torch.randint(256, (4, 6), dtype=torch.int32), tmp_path / "image.png"
    gray[0] = 255
    plain = Image.fromarray(gray.to(torch.uint8).numpy()).convert("RGB")
    transparent, exif = plain.convert("RGBA"), Image.Exif()
    transparent.paste((0, 0, 0, 0), (0, 0, 6, 1))
    exif[0x0112] = 6  # To be turned clockwise.
    deep = Image.fromarray((gray * 257).to(torch.uint16).numpy())
    for image, options in ((transparent, {}), (plain.rotate(90, expand=True), {"exif": exif}), (deep, {})):
        image.save(path, **options)
        assert read_image(path).tobytes() == plain.tobytes()
