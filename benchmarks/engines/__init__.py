"""Times real vLLM engines with and without narrows, on the same random weights.

docs/model-benchmarks.md gives the method.
"""
