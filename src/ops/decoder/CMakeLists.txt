narrows_add_op(SOURCES checks.cpp op.cpp PER_ISA router_cpu.cpp)
