find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
                OUTPUT_VARIABLE tvm_ffi_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(narrows_bindings OBJECT ${sources})
target_link_libraries(narrows_bindings PUBLIC narrows tvm_ffi::header tvm_ffi::shared ${CMAKE_DL_LIBS})
# Nothing of the static libraries is exported, so our CUDA runtime and torch's never see each other's symbols.
target_link_options(narrows_bindings INTERFACE LINKER:--exclude-libs,ALL)

add_library(narrows_ffi MODULE)
target_link_libraries(narrows_ffi PRIVATE narrows_bindings)
if(SKBUILD)
  install(TARGETS narrows_ffi LIBRARY DESTINATION narrows COMPONENT python)
endif()
