narrows_add_op(SOURCES run.cpp PER_ISA cpu.cpp CUDA reference.cu sm90.cu halves.cu)
