"""The attention layer of DeepSeek V4.1, and the stages and the cache that V4 shares with it."""
