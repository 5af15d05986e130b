"""The whole of DeepSeek V4 and V4.1, on narrows' operators. See docs/deepseek-v4.md."""
