"""The format of the compressed-tensors library, which vLLM and transformers read. See docs/checkpoints.md."""
