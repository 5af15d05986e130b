narrows_add_op(SOURCES checks.cpp gemm_f16.cpp layout.cpp op.cpp projection.cpp weights.cpp PER_ISA cpu.cpp
               CUDA cuda/absorb.cu cuda/norm_rope_store.cu cuda/reference.cu SM90 sm90.cu)
