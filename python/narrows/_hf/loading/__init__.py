"""Loading a checkpoint into a transformers model, and saving one."""
