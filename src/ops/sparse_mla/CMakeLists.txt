narrows_add_op(
  SOURCES checks.cpp op.cpp cpu/kernel.cpp cuda/plan.cpp cuda/mma_sync/plan.cpp sm90/plan.cpp
  PER_ISA cpu/microkernel.cpp
  CUDA cuda/combine.cu cuda/for_each.cu
  SM80 sm80/launch.cu
  SM90 sm90/launch.cpp sm90/mma_sync.cu sm90/heads8.cu sm90/heads16.cu sm90/heads32.cu sm90/heads64.cu)
