narrows_add_op(SOURCES kernel.cpp PER_ISA gemm.cpp)
