add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${narrows_gencode_SM90}>")
set(tools sweep_sm90 tune_sm90)
if(NARROWS_WITH_SM80)
  list(APPEND tools tune_sm80)
endif()
foreach(tool IN LISTS tools)
  add_executable(${tool} ${tool}.cu)
  target_link_libraries(${tool} PRIVATE narrows narrows_private)
endforeach()

add_executable(host_reads host_reads.cu)
target_link_libraries(host_reads PRIVATE narrows_private CUDA::cudart_static CUDA::cuda_driver)

if(NARROWS_PYTHON)
  add_library(narrows_dry MODULE dry_calls.cpp)
  target_link_libraries(narrows_dry PRIVATE narrows_bindings CUDA::cudart_static)
  target_link_options(narrows_dry PRIVATE LINKER:--wrap=cudaLaunchKernelExC,--wrap=cudaMemsetAsync
                                          LINKER:--wrap=TVMFFIEnvTensorAlloc)
endif()
