narrows_add_op(SOURCES checks.cpp op.cpp reference.cpp cpu/kernel.cpp PER_ISA cpu/strips.cpp CUDA reference.cu)
add_subdirectory(sm90)
