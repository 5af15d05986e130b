"""Times layer-cut DeepSeek models in vLLM with and without narrows, and compares their log-probabilities."""
