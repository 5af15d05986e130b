narrows_add_op(SOURCES arguments.cpp op.cpp PER_ISA read_cpu.cpp CUDA read.cu)
