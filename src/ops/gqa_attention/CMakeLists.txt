narrows_add_op(SOURCES op.cpp PER_ISA cpu.cpp)
