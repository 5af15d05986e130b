"""Small random models that take images, and inputs for them."""

import copy

import torch
import transformers

IMAGE = 10
_TEXT = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
_VIT = _TOWER | {"image_size": 8, "patch_size": 4}
_QWEN = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
        "patch_size": 4,
    },
    "image_token_id": IMAGE,
    "video_token_id": 11,
    "vision_start_token_id": 12,
    "vision_end_token_id": 13,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_QWEN_VL = _QWEN | {"vision_config": _QWEN["vision_config"] | {"deepstack_visual_indexes": [0]}}
# By model_type: the config's options, those of its text part, and the shape of an image that gives four tokens.
FAMILIES = {
    "qwen3_5": (_QWEN, {"layer_types": ["linear_attention", "full_attention"]}, (16, 96)),
    "qwen3_vl": (_QWEN_VL, _MROPE, (16, 96)),
    "qwen3_vl_moe": (
        _QWEN_VL,
        _MROPE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        (16, 96),
    ),
    "gemma3": ({"vision_config": _VIT, "mm_tokens_per_image": 4, "image_token_index": IMAGE}, {}, (1, 3, 8, 8)),
    "gemma4": (
        {
            "vision_config": _TOWER
            | {
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 4,
                "pooling_kernel_size": 2,
                "position_embedding_size": 4,
            },
            "image_token_id": IMAGE,
        },
        {"hidden_size_per_layer_input": 0, "global_head_dim": 16},
        (1, 16, 48),
    ),
    "llama4": (
        {
            "vision_config": _VIT
            | {"image_size": 16, "intermediate_size": 128}
            | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
            "image_token_index": IMAGE,
        },
        {"intermediate_size": 32, "intermediate_size_mlp": 128, "num_local_experts": 2, "num_experts_per_tok": 2},
        (1, 3, 16, 16),
    ),
    "mistral3": (
        {
            "vision_config": _VIT | {"model_type": "pixtral", "image_size": 16, "head_dim": 16},
            "image_token_index": IMAGE,
        },
        {"model_type": "mistral"},
        (1, 3, 16, 16),
    ),
    "llava": (
        {"vision_config": _VIT | {"model_type": "clip_vision_model"}, "image_token_index": IMAGE},
        {"model_type": "llama"},
        (1, 3, 8, 8),
    ),
}


def multimodal_model(family, **text_options):
    options, text, _ = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(family, text_config=_TEXT | text | text_options, **options)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma 3 starts it at zero, which hides the image.
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@torch.no_grad()
def image_logits(model, seed=0):
    """For a prompt with one image, which `seed` chooses."""
    family = model.config.model_type
    ids = torch.tensor([[30, 12, *[IMAGE] * 4, 13, 40]])
    pixels = torch.randn(FAMILIES[family][2], generator=torch.Generator().manual_seed(seed)) * 30
    inputs = {"input_ids": ids, "pixel_values": pixels}
    if family.startswith("qwen"):
        inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": (ids == IMAGE).int()}
    elif family == "mistral3":
        inputs["image_sizes"] = torch.tensor([[16, 16]])
    elif family == "gemma4":
        inputs["image_position_ids"] = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    return model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}).logits.float().cpu()
