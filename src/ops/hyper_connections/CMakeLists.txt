narrows_add_op(SOURCES op.cpp PER_ISA cpu.cpp CUDA one_pass.cu sm90.cu)
