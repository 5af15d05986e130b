narrows_add_op(SOURCES plan.cpp CUDA gemm.cpp floats.cu MMA codes.cu)
