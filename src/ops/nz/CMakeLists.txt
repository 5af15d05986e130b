narrows_add_op(SOURCES op.cpp CUDA cuda.cu)
