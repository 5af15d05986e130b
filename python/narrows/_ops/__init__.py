"""The operators: each allocates its results and calls the compiled library."""
