"""Plain torch in place of the attention kernels that vLLM's package on PyPI lacks for the CPU."""

import torch


def causal_attention(query, key, value, scale, sinks):
    """All are `[heads, tokens, head size]`, and the queries are the last tokens. A head's sink is one more logit."""
    key, value = (x.float().repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    scores = query.float() @ key.mT * scale
    hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(key.shape[1] - query.shape[1] + 1)
    scores = scores.masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
    return ((scores - total).exp() @ value).to(query.dtype)
