narrows_add_op(SOURCES op.cpp PER_ISA cpu.cpp CUDA cuda/gate.cu cuda/hash.cu cuda/lookup.cu cuda/reference.cu)
