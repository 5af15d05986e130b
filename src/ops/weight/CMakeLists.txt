narrows_add_op(SOURCES check_parts.cpp pack.cpp unpack.cpp concat_shard.cpp quantize.cpp PER_ISA search_cpu.cpp CUDA kernels.cu)
