narrows_add_op(CUDA kernel.cpp library.cpp finish.cu)
