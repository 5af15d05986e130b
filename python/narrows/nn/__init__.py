"""Modules that hold quantized weights and caches."""

from narrows.nn._deepseek_v41._attention import DeepseekV41Attention
from narrows.nn._deepseek_v41._cache import DeepseekV41Cache
from narrows.nn._deepseek_v41._config import DeepseekV41Config
from narrows.nn._experts import Experts
from narrows.nn._linear import Linear

__all__ = ["DeepseekV41Attention", "DeepseekV41Cache", "DeepseekV41Config", "Experts", "Linear"]
