"""Times real vLLM engines with and without narrows, on the same random weights. docs/vllm.md gives the method."""
