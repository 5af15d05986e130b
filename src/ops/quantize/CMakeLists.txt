narrows_add_op(SOURCES op.cpp reference.cpp PER_ISA cpu.cpp
               CUDA reference.cu sm90/quantize.cu sm90/layer_input.cu sm90/dequantize.cu)
