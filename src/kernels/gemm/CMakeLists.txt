narrows_add_op(SOURCES operands.cpp prefetch.cpp reference.cpp select.cpp CUDA reference.cu)
add_subdirectory(cpu)
add_subdirectory(sm90)
add_subdirectory(cublaslt)
