# Compilers, their flags, and the decision to build CUDA.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(NARROWS_CCACHE ccache)
if(NARROWS_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${NARROWS_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${NARROWS_CCACHE})
endif()

find_package(Threads REQUIRED)

# A fused multiply-add rounds differently, so only the kernels that ask for one get one.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-ffp-contract=off>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${NARROWS_WERROR})
if(NARROWS_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g1>")
  add_link_options(-fsanitize=address,undefined)
endif()

set(NARROWS_WITH_CUDA 0)
if(NARROWS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(NARROWS_WITH_CUDA 1)
  endif()
elseif(NARROWS_CUDA)
  set(NARROWS_WITH_CUDA 1)
endif()
message(STATUS "narrows: CUDA kernels: ${NARROWS_WITH_CUDA}")

if(NARROWS_WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # architectures.cmake gives each file its own.
  # A static runtime lets the library load on a machine with no CUDA at all.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    message(FATAL_ERROR "narrows needs CUDA 12.9 or later, found ${CMAKE_CUDA_COMPILER_VERSION}. "
                        "Set NARROWS_CUDA=OFF for a CPU-only build.")
  endif()
  find_package(CUDAToolkit REQUIRED)
  # CMake learns this flag in 3.25.2, one release after Debian 12's.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;-Xptxas=--warn-on-spills>")
  if(NARROWS_LINEINFO)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  endif()

  find_package(Python COMPONENTS Interpreter)
  if(Python_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "import importlib.util as u; print(u.find_spec('cutlass_library').submodule_search_locations[0])"
      OUTPUT_VARIABLE cutlass_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  find_path(NARROWS_CUTLASS_INCLUDE cute/arch/mma_sm90_gmma.hpp HINTS "${cutlass_package}/source/include" NO_CACHE)
  if(NOT NARROWS_CUTLASS_INCLUDE)
    message(FATAL_ERROR "The CUDA kernels need the CUTLASS headers: run `pip install --no-deps nvidia-cutlass`, "
                        "or set NARROWS_CUTLASS_INCLUDE, or set NARROWS_CUDA=OFF.")
  endif()
endif()
