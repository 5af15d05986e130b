narrows_add_op(SOURCES checks.cpp layout.cpp op.cpp product.cpp projection.cpp weights.cpp PER_ISA product_cpu.cpp
               CUDA absorb.cu reference.cu rows.cu)
