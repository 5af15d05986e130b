"""`vllm serve MODEL --quantization narrows`. See docs/vllm.md."""


def _register() -> None:
    """The entry point, which every process of vLLM calls, some more than once."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from narrows.integrations.vllm._config import NarrowsConfig
    from narrows.integrations.vllm._source import METHOD

    register_quantization_config(METHOD)(NarrowsConfig)
