narrows_add_op(SOURCES division.cpp CUDA kernel.cpp merge.cu heads8.cu heads16.cu heads32.cu heads64.cu)
