narrows_add_op(SOURCES checks.cpp op.cpp reference.cpp CUDA reference.cu)
