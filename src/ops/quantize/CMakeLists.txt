narrows_add_op(SOURCES op.cpp static_rows.cpp PER_ISA cpu/kernel.cpp
               CUDA cuda/activations.cu cuda/dequantize.cu cuda/quantize.cu cuda/reference.cu cuda/static_rows.cu)
