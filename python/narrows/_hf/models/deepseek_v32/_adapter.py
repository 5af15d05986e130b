"""Puts a loaded DeepSeek V3.2 on narrows' operators."""

from narrows._hf.models.deepseek_v32._attention import make_sparse as adapt

__all__ = ["adapt"]
