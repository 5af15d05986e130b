"""DeepSeek V3.2, V4 and V4.1, and GLM-5, on narrows' indexer and sparse attention.

vLLM has no hook for these models' indexers, nor for V4's attention. So our loader lets vLLM build its own model, and
then turns those modules into subclasses of ours. vLLM's classes stay as they are, and so does any other model.
"""
