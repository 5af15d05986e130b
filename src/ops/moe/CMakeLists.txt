narrows_add_op(SOURCES experts/op.cpp experts/reference.cpp experts/cpu.cpp
               PER_ISA experts/cpu_rows.cpp
               CUDA experts/reference.cu)
