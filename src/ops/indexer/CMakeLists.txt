narrows_add_op(
  SOURCES checks.cpp op.cpp prepare_indices.cpp reference.cpp cpu/kernel.cpp cpu/selection.cpp sm90/plan.cpp
  PER_DOT_ISA cpu/scores.cpp
  CUDA plan_rows.cu sm90/kernel.cpp sm90/select.cu sm90/sorting.cu
       sm90/int8.cu sm90/fp8.cu sm90/hifloat8.cu sm90/mxfp8.cu sm90/mxfp4.cu)
