narrows_add_op(SOURCES choose.cpp plan.cpp CUDA kernel.cpp int8.cu int4.cu int4_float_groups.cu fp8.cu fp8_block.cu
               halves.cu)
add_subdirectory(experts)
