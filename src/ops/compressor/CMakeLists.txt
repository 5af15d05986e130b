narrows_add_op(SOURCES op.cpp PER_ISA cpu.cpp CUDA cuda/kernel.cu cuda/reference.cu SM90 sm90/kernel.cu)
