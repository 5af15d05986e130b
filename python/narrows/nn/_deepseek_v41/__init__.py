"""The attention layer of DeepSeek V4.1, and its cache."""
