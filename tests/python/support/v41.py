"""DeepSeek V4.1's attention for one whole sequence in plain torch, and a driver for narrows' layers."""

import math

import torch

from narrows.nn import DeepseekV41Attention
from support import formats
from support.cache import encode_tokens, rms_norm, rope
from support.compressor import averages


def product(x, weight):
    """A weight that stands for a quantized one has `input_format`, a type and a granularity."""
    if hasattr(weight, "input_format"):
        dtype, granularity = weight.input_format
        x = formats.real_values(*formats.quantize(x, dtype, granularity=granularity), dtype, granularity=granularity)
    return (x.double() @ weight.double().T).bfloat16()


def through_cache(x, name):
    return encode_tokens(x.reshape(-1, 512), name)[-1].view(x.shape)


def through_mxfp4(x):
    codes, scales = formats.quantize(x.flatten(0, -2), "mxfp4", round_scale_up=True)
    return formats.real_values(codes, scales, "mxfp4").view(x.shape).double()


class Reference:
    """Call it on the layers in order. Sums are float64, and what the model names is rounded to bfloat16."""

    def __init__(self, config):
        self.config = config
        self.selections = {}

    def norm(self, x, weight):
        return rms_norm(x, weight, self.config.norm_eps).bfloat16()

    def turn(self, x, positions):
        config, width = self.config, self.config.rope_head_dim
        pairs = torch.arange(width // 2, dtype=torch.float64)
        theta = config.compress_rope_theta if self.ratio else config.rope_theta
        speeds = theta ** (-2 * pairs / width)
        if self.ratio:
            low, high = (
                math.log(config.original_seq_len / (2 * math.pi * beta), theta) * width / 2
                for beta in (config.beta_fast, config.beta_slow)
            )
            low, high = max(math.floor(low), 0), min(math.ceil(high), width - 1)
            speeds *= 1 + ((pairs - low) / (high - low)).clamp(0, 1) * (1 / config.rope_factor - 1)
        phases = positions[:, None] * speeds.float()
        return rope(x, phases.cos(), phases.sin()).bfloat16()

    def compress(self, w, x):
        if self.ratio == 1:
            pooled = product(x, w["compressor.wkv.weight"])
        else:
            kv, gate = (x.double() @ w[f"compressor.{name}.weight"].double().T for name in ("wkv", "wgate"))
            pooled = averages(kv, gate, None, self.ratio, False).bfloat16()
        latent, firsts = self.norm(pooled, w["compressor.norm.weight"]), torch.arange(len(pooled)) * self.ratio
        keys = self.norm(product(latent, w["indexer.wk.weight"]), w["indexer.k_norm.weight"])
        self.keys = through_mxfp4(self.turn(keys, firsts))
        self.compressed = through_cache(self.turn(latent, firsts), "v41_fp4")

    def select(self, layer, w, x, low_rank_q):
        config, positions = self.config, torch.arange(len(x))
        q = through_mxfp4(self.turn(product(low_rank_q, w["indexer.wq_b.weight"]).unflatten(1, (-1, 128)), positions))
        weights = product(x, w["indexer.weights_proj.weight"]) * (128 * config.index_n_heads) ** -0.5
        scores = ((q @ self.keys.T).relu() * weights[..., None]).sum(1)
        groups, visible = torch.arange(len(self.keys)), (positions[:, None] + 1) // self.ratio
        scores[groups >= visible] = -torch.inf
        blocks = (groups // config.candidate_block_size).expand_as(scores)
        if layer == config.candidate_source_layer:
            best = torch.full_like(scores, -torch.inf).scatter_reduce(1, blocks, scores, "amax")
            best.scatter_(1, (visible - 1).clamp(min=0) // config.candidate_block_size, torch.inf)
            self.candidates = highest(best, config.candidate_topk_blocks).gather(1, blocks)
        elif layer > config.candidate_source_layer >= 0:
            scores[~self.candidates] = -torch.inf
        self.selections[layer] = self.chosen = highest(scores, config.index_topk)

    def __call__(self, layer, weights, x):
        config, positions = self.config, torch.arange(len(x))
        w = {name: weight.cpu() for name, weight in weights.items()}
        self.ratio = config.compress_ratios[layer]
        low_rank_q = self.norm(product(x, w["wq_a.weight"]), w["q_norm.weight"])
        q = self.turn(product(low_rank_q, w["wq_b.weight"]).unflatten(1, (-1, 512)), positions)
        rows = self.norm(product(x, w["wkv.weight"]), w["kv_norm.weight"])
        rows = through_cache(self.turn(rows, positions), "v41_fp8")
        seen = (positions <= positions[:, None]) & (positions > positions[:, None] - config.window_size)
        if layer in config.kv_source_layers:
            self.compress(w, x)
        if layer in config.index_source_layers:
            self.select(layer, w, x, low_rank_q)
        if self.ratio:
            rows, seen = torch.cat([rows, self.compressed]), torch.cat([seen, self.chosen], 1)
        terms = (q.double() @ rows.double().T / 512**0.5).exp() * seen[:, None]
        out = terms @ rows.double() / (terms.sum(2) + w["attn_sink"].exp())[..., None]
        out = through_cache(self.turn(out.bfloat16(), -positions), "v41_fp8").view(len(x), config.o_groups, -1)
        parts = zip(out.unbind(1), w["wo_a.weight"].chunk(config.o_groups), strict=True)
        return product(torch.cat([product(*part) for part in parts], 1), w["wo_b.weight"])


def highest(scores, count):
    """A mask. Ties go to the lower index."""
    order = scores.sort(dim=1, descending=True, stable=True).indices[:, :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, order, True) & (scores > -torch.inf)


def random_layers(config, device):
    layers = torch.nn.ModuleList(DeepseekV41Attention(config, layer) for layer in range(len(config.compress_ratios)))
    for name, parameter in layers.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(0 if "sink" in name else 1, 0.5)
        else:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
    return layers.to(device)


def run_steps(config, layers, cache, inputs, steps, padding=0):
    """`inputs` has each sequence's `[layers, tokens, dim]`. Returns the like of outputs, and of selections."""
    device = layers[0].attn_sink.device
    outputs, selections = [], []
    for counts in steps:
        x = torch.cat([x[:, at : at + count] for x, at, count in zip(inputs, cache.lengths, counts, strict=True)], 1)
        x = torch.nn.functional.pad(x, (0, 0, 0, padding), value=torch.nan).to(device)
        cache.begin_step(counts)
        *y, padded = torch.stack([layer(x[i], cache) for i, layer in enumerate(layers)]).split([*counts, padding], 1)
        assert not padded.any()
        outputs.append(y)
        chosen = torch.stack([cache.selection(layer) for layer in config.index_source_layers])
        selections.append(chosen.split([*counts, padding], 1)[:-1])
    return [[torch.cat(parts, 1).cpu() for parts in zip(*results, strict=True)] for results in (outputs, selections)]
