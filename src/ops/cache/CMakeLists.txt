narrows_add_op(SOURCES arguments.cpp op.cpp PER_ISA cpu.cpp CUDA cuda.cu)
