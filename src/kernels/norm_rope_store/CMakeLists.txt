narrows_add_op(SOURCES kernels.cpp PER_ISA cpu.cpp CUDA cuda/kernel.cu cuda/reference.cu cuda/rope_neox.cu)
