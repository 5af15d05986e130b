narrows_add_op(SOURCES kernel.cpp PER_DOT_ISA gemm.cpp)
