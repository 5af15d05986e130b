"""The whole of a `TinyCheckpoint` for one sequence in plain torch. It rounds the caches and the layers' inputs."""

import collections
import contextlib

import numpy as np
import torch
from torch.nn.functional import pad, silu, softplus

from narrows._hf.models.deepseek_v4._attention import Step
from narrows.nn import DeepseekV41Config
from support.cache import rms_norm
from support.compressor import averages
from support.engram import rows_of_token
from support.hyper_connections import coefficients
from support.v4_checkpoint import PRIMES
from support.v41 import Reference, highest, product, through_cache, through_mxfp4

_HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double() / 128**0.5


# The median and the largest error of a sublayer's rows, and the least share of chosen groups that agree.
# The CPU's sums are as good as exact, so few codes differ from the reference's. A GPU's last bits differ, after which
# each of a sublayer's last two FP8 roundings adds an error of its own on both sides: √4 times 2.7%.
_LIMITS = {"cpu": (0.03, 0.06, 0.98), "cuda": (0.055, 0.11, 0.85)}


class V41Attention(Reference):
    """Attends to the groups in `given`, and keeps its own choice in `selections`."""

    def select(self, *arguments):
        super().select(*arguments)
        self.chosen = self.given[:, : self.chosen.shape[1]]


class V4Attention(Reference):
    def pool(self, w, name, x):
        kv, gate = (x.double() @ w[f"{name}.{part}.weight"].double().T for part in ("wkv", "wgate"))
        pooled = averages(kv, gate, w[f"{name}.ape"], self.ratio, self.ratio == 4).bfloat16()
        return self.turn(self.norm(pooled, w[f"{name}.norm.weight"]), torch.arange(len(pooled)) * self.ratio)

    def __call__(self, layer, w, x):
        config, positions = self.config, torch.arange(len(x))
        self.ratio = config.compress_ratios[layer]
        low_rank_q = self.norm(product(x, w["wq_a.weight"]), w["q_norm.weight"])
        q = self.turn(
            self.norm(product(low_rank_q, w["wq_b.weight"]).unflatten(1, (-1, 512)), torch.ones(1)), positions
        )
        rows = self.turn(self.norm(product(x, w["wkv.weight"]), w["kv_norm.weight"]), positions)
        seen = (positions <= positions[:, None]) & (positions > positions[:, None] - config.window_size)
        if self.ratio:
            groups = self.pool(w, "compressor", x)
            chosen = torch.arange(len(groups)) < (positions[:, None] + 1) // self.ratio
            if self.ratio == 4:
                keys = through_mxfp4(product(self.pool(w, "indexer.compressor", x), _HADAMARD))
                index_q = self.turn(product(low_rank_q, w["indexer.wq_b.weight"]).unflatten(1, (-1, 128)), positions)
                dots = through_mxfp4(product(index_q, _HADAMARD)) @ keys.T
                scores = (dots.relu() * product(x, w["indexer.weights_proj.weight"])[..., None]).sum(1)
                self.selections[layer] = highest(scores.masked_fill(~chosen, -torch.inf), config.index_topk)
                chosen = self.given[:, : len(groups)]
            rows, seen = torch.cat([rows, groups]), torch.cat([seen, chosen], 1)
        rows = through_cache(rows, "v4_fp8_split").double()
        terms = (q.double() @ rows.T / 512**0.5).exp() * seen[:, None]
        out = terms @ rows / (terms.sum(2) + w["attn_sink"].exp())[..., None]
        out = self.turn(out.bfloat16(), -positions).view(len(x), config.o_groups, -1)
        parts = zip(out.unbind(1), w["wo_a.weight"].chunk(config.o_groups), strict=True)
        return product(torch.cat([product(*part) for part in parts], 1), w["wo_b.weight"])


class ReferenceModel:
    def __init__(self, checkpoint):
        self.checkpoint, self.settings = checkpoint, checkpoint.settings
        settings, self.eps = self.settings, self.settings["rms_norm_eps"]
        ratios = settings["compress_ratios"][: settings["num_hidden_layers"]]
        sources = [layer for layer, ratio in enumerate(ratios) if ratio]
        config = DeepseekV41Config(
            **{key: settings[key] for key in ("o_groups", "index_n_heads", "index_topk")},
            **{
                key: value
                for key, value in settings.items()
                if key in ("candidate_topk_blocks", "candidate_block_size")
            },
            window_size=settings["sliding_window"],
            norm_eps=self.eps,
            original_seq_len=settings["rope_scaling"]["original_max_position_embeddings"],
            compress_ratios=ratios,
            kv_source_layers=settings.get("kv_source_layer_ids", sources),
            index_source_layers=settings.get("index_source_layer_ids", sources),
            candidate_source_layer=settings.get("candidate_source_layer_id", -1),
        )
        self._attention = (V41Attention if checkpoint.is_v41 else V4Attention)(config)

    def under(self, prefix):
        return {name[len(prefix) :]: value for name, value in self.checkpoint.values.items() if name.startswith(prefix)}

    def attention(self, layer, hidden, indices):
        """With its norm, like `mixture`, and with the model's own selection. Call it on the layers in order."""
        self._attention.given = (indices[..., None] == torch.arange(len(hidden))).any(1)
        x = rms_norm(hidden, self.checkpoint.values[f"layers.{layer}.attn_norm.weight"], self.eps).bfloat16()
        return self._attention(layer, self.under(f"layers.{layer}.attn."), x).double()

    def mixture(self, layer, hidden, ids):
        x = rms_norm(hidden, self.checkpoint.values[f"layers.{layer}.ffn_norm.weight"], self.eps).bfloat16()
        w, limit = self.under(f"layers.{layer}.ffn."), self.settings["swiglu_limit"]

        def mlp(name):
            gate, up = (product(x, w[f"{name}.{part}.weight"]).float() for part in ("w1", "w3"))
            return product(silu(gate.clamp(max=limit)) * up.clamp(-limit, limit), w[f"{name}.w2.weight"]).double()

        scores = softplus(x.double() @ w["gate.weight"].double().T).sqrt()
        chosen = w["gate.tid2eid"][ids] if "gate.tid2eid" in w else (scores + w["gate.bias"]).topk(2).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares *= self.settings["routed_scaling_factor"] / shares.sum(1, keepdim=True)
        return mlp("shared_experts") + sum(share[:, None] * mlp(f"experts.{e}") for e, share in enumerate(shares.T))

    def engram(self, layer, streams, ids):
        w, mapped = self.under(f"layers.{layer}.engram."), self.checkpoint.token_map
        bound = (2**63 - 1) // self.settings["engram_compressed_vocab_size"] // 2
        multipliers = (2 * np.random.default_rng(10007 * layer).integers(0, bound, 4) + 1).tolist()
        sizes, tokens = torch.tensor(PRIMES[layer]).view(3, 2).tolist(), mapped[ids].tolist()
        rows = [rows_of_token(tokens[last::-1][:4], multipliers, sizes, int(mapped[2])) for last in range(len(ids))]
        kv = product(w["embed.weight"][torch.tensor(rows)].flatten(1), w["wkv.weight"]).unflatten(1, (5, -1))
        z = (rms_norm(streams, w["q_weight"], self.eps) * rms_norm(kv[:, :4], w["k_weight"], self.eps)).sum(2)
        gate = (z.sign() * (z.abs() / streams.shape[2] ** 0.5).sqrt()).sigmoid()
        return streams + gate[..., None] * kv[:, 4:]

    def _mix(self, name, streams):
        fn, base, scale = (self.checkpoint.values[f"{name}_{part}"] for part in ("fn", "base", "scale"))
        fn, base, scale = pad(fn, (0, 0, 0, 24 - len(fn))), pad(base, (0, 24 - len(base))), scale.expand(3)
        return coefficients(streams, fn, scale, base, norm_eps=self.eps)

    def check(self, ids, record, logits, rows=slice(None)):
        """Compares the input and the output of every sublayer, and the logits of `rows`.

        A last bit can move a 4-bit code or decide a near tie, and the next layers would magnify that. So each sublayer
        gets the model's own input and selection, and the streams get the model's own output.
        """
        values, is_v41 = self.checkpoint.values, self.checkpoint.is_v41
        *limits, agreement = _LIMITS[logits.device.type]
        streams, earlier = values["embed.weight"][ids].double()[:, None].expand(-1, 4, -1), torch.eye(1, 4)
        sublayers = iter(torch.stack([record[position] for position in range(len(ids))], 2))
        for layer in range(self.settings["num_hidden_layers"]):
            if is_v41 and layer in PRIMES:
                streams = self.engram(layer, streams, ids)
            for name in ("attn", "ffn"):
                (x, y, indices), (pre, post, comb) = next(sublayers), self._mix(f"layers.{layer}.hc_{name}", streams)
                _assert_near(
                    x[rows], ((earlier if is_v41 else pre)[..., None] * streams).sum(1)[rows], (layer, "input")
                )
                want = self.attention(layer, x, indices) if name == "attn" else self.mixture(layer, x, ids)
                _assert_near(y[rows], want[rows], (layer, name), *limits)
                if name == "attn" and (own := self._attention.selections.get(layer)) is not None:
                    given = self._attention.given[rows, : own.shape[1]]
                    assert torch.equal(given.sum(1), own[rows].sum(1)), layer
                    assert (given & own[rows]).sum() >= agreement * given.sum(), layer
                streams, earlier = post[..., None] * y[:, None] + comb.mT @ streams, pre
        last = earlier if is_v41 else self._mix("hc_head", streams)[0]
        x = rms_norm((last[..., None] * streams).sum(1), values["norm.weight"], self.eps)
        _assert_near(logits.cpu(), x[rows] @ values["head.weight"].double().T, "logits")


def _assert_near(got, want, where, median=0.03, largest=0.06):
    assert got.shape == want.shape, where
    errors = (got.double() - want).norm(dim=1) / want.norm(dim=1)
    assert len(errors) < 10 or errors.median() < median, (where, errors)
    assert errors.max() < largest, (where, errors)


@contextlib.contextmanager
def recording(model):
    """Yields, by sequence and position, the latest `[sublayers, 3, hidden]`: inputs, outputs and padded indices."""
    records, calls = collections.defaultdict(dict), []

    def note_sublayer(_sublayer, inputs, y):
        call = torch.stack([inputs[0], y, torch.full_like(y, -1)]).float()
        if isinstance(inputs[-1], Step) and (indices := inputs[-1].indices) is not None:
            call[2, :, : indices.shape[1]] = indices
        calls.append(call)

    def note_step(_decoder, inputs, _output):
        rows, metadata = iter(torch.stack(calls).cpu().unbind(2)), inputs[0]._builder.metadata
        for sequence, span in enumerate(zip(metadata.starts.tolist(), metadata.seq_lens.tolist(), strict=True)):
            records[sequence].update(zip(range(*span), rows, strict=False))
        calls.clear()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.model.register_forward_hook(note_step))
        for sublayer in (each for layer in model.model.layers for each in (layer.attn, layer.ffn)):
            hooks.enter_context(sublayer.register_forward_hook(note_sublayer))
        yield records
