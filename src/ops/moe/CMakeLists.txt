narrows_add_op(SOURCES offload/op.cpp offload/cpu_share.cpp CUDA offload/exchange.cu)
narrows_add_op(SOURCES route/op.cpp route/reference.cpp PER_ISA route/cpu.cpp CUDA route/cuda.cu)
narrows_add_op(SOURCES experts/op.cpp experts/reference.cpp experts/cpu/kernel.cpp
               PER_ISA experts/cpu/rows.cpp
               CUDA experts/reference.cu experts/cuda/chain.cpp experts/cuda/dispatch.cu experts/cuda/scatter.cu
                    experts/cuda/activation_combine.cu
               SM80 experts/sm80.cpp SM90 experts/sm90.cpp)
narrows_add_op(CUDA experts/gemv/chain.cpp experts/gemv/floats.cu MMA experts/gemv/codes.cu SM90 experts/gemv/sm90.cu)
