narrows_add_op(SOURCES pack.cpp concat_shard.cpp quantize.cpp CUDA kernels.cu)
