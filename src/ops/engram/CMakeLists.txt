narrows_add_op(SOURCES op.cpp PER_ISA cpu.cpp CUDA gate.cu hash.cu lookup.cu)
