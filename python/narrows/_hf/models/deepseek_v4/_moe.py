"""The mixture-of-experts sublayer of DeepSeek V4 and V4.1, with its norm."""

from torch import Tensor, nn

from narrows._hf.models.deepseek_v4._architecture import Architecture
from narrows._hf.models.deepseek_v4._layout import Weights
from narrows._hf.models.deepseek_v4._projections import JoinedLinear, UnroundedLinear, frozen
from narrows._ops.moe import moe_route


class Mixture(nn.Module):
    """The shared expert has another scheme than the routed ones, and so cannot join their stack."""

    tid2eid: Tensor | None

    def __init__(self, architecture: Architecture, layer: int, weights: Weights) -> None:
        super().__init__()
        self._architecture = architecture
        prefix, is_hashed = f"layers.{layer}.ffn.", layer < architecture.hash_layers
        self.norm = frozen(weights.tensor(f"layers.{layer}.ffn_norm.weight"))
        self.gate = UnroundedLinear(weights.tensor(f"{prefix}gate.weight"))
        self.bias = None if is_hashed else frozen(weights.tensor(f"{prefix}gate.bias"))
        self.register_buffer("tid2eid", weights.tensor(f"{prefix}gate.tid2eid") if is_hashed else None)
        self.shared_gate_up, self.shared_down = (
            JoinedLinear([weights.linear(f"{prefix}shared_experts.{name}.weight") for name in names])
            for names in (["w1", "w3"], ["w2"])
        )
        self.experts = weights.experts(layer)

    def forward(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        architecture = self._architecture
        x = self.shared_gate_up.normalize(hidden, self.norm, architecture.eps)
        shared = self.shared_down(self.shared_down.activate(self.shared_gate_up(x), architecture.swiglu_limit))
        routing = moe_route(
            self.gate(x.floats),
            self.bias,
            token_ids=None if self.tid2eid is None else token_ids,
            hash_table=self.tid2eid,
            top_k=architecture.top_k,
            scoring=architecture.scoring,
            normalize=architecture.normalizes,
            scale=architecture.routed_scale,
        )
        y: Tensor = shared.add_(self.experts(x.floats, routing.topk_ids, routing.topk_weights))
        return y
