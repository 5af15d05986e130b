narrows_add_op(SOURCES route/op.cpp route/reference.cpp PER_ISA route/cpu.cpp CUDA route/sm90.cu)
narrows_add_op(SOURCES experts/op.cpp experts/reference.cpp experts/cpu.cpp
               PER_ISA experts/cpu_rows.cpp
               CUDA experts/reference.cu experts/sm90/kernel.cpp experts/sm90/dispatch.cu experts/sm90/slots.cu)
