"""Everything that depends on transformers: loading, converting, saving and decoding its models."""
