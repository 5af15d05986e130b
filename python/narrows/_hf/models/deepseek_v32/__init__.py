"""DeepSeek V3.2 on the sparse attention operators."""
