# The instruction sets of the CPU kernels, as in src/cpu/dispatch.h, and their compiler flags.
set(narrows_isas Portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND narrows_isas Avx2 AvxVnni Avx512Vnni)
endif()
set(narrows_flags_Avx2 -mavx2 -mfma -mf16c)
set(narrows_flags_AvxVnni ${narrows_flags_Avx2} -mavxvnni)
set(narrows_flags_Avx512Vnni ${narrows_flags_Avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)

# Adds one folder's files to the library. PER_DOT_ISA files are compiled once for each instruction set, and PER_ISA files
# for all but AVX-VNNI, which adds only integer dot products. CUDA files are left out of a build without CUDA.
function(narrows_add_op)
  cmake_parse_arguments(PARSE_ARGV 0 files "" "" "SOURCES;PER_ISA;PER_DOT_ISA;CUDA")
  target_sources(narrows PRIVATE ${files_SOURCES})
  if(NARROWS_WITH_CUDA)
    target_sources(narrows PRIVATE ${files_CUDA})
  endif()
  foreach(isa IN LISTS narrows_isas)
    target_sources(narrows_${isa} PRIVATE ${files_PER_DOT_ISA})
    if(NOT isa STREQUAL "AvxVnni")
      target_sources(narrows_${isa} PRIVATE ${files_PER_ISA})
    endif()
  endforeach()
endfunction()
