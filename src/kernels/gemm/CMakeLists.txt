narrows_add_op(SOURCES operands.cpp prefetch.cpp reference.cpp select.cpp cuda/tile_scheduler.cpp
               CUDA cuda/stream_k.cpp reference.cu)
add_subdirectory(cpu)
add_subdirectory(gemv)
add_subdirectory(sm80)
add_subdirectory(sm90)
add_subdirectory(cublaslt)
