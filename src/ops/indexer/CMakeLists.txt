narrows_add_op(
  SOURCES checks.cpp op.cpp prepare_indices.cpp cpu/kernel.cpp cpu/topk.cpp cuda/chunk.cpp sm80/plan.cpp
  PER_DOT_ISA cpu/microkernel.cpp
  CUDA cuda/driver.cpp cuda/for_each.cu cuda/sort.cu cuda/topk.cu
  SM80 sm80/launch.cpp sm80/int8.cu sm80/fp8.cu sm80/hifloat8.cu sm80/mxfp8.cu sm80/mxfp4.cu
  SM90 sm90/launch.cpp sm90/topk.cu sm90/int8.cu sm90/fp8.cu sm90/hifloat8.cu sm90/mxfp8.cu sm90/mxfp4.cu)
