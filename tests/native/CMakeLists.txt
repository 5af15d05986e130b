find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
add_executable(narrows_tests ${sources})
target_include_directories(narrows_tests PRIVATE .)
target_link_libraries(narrows_tests PRIVATE narrows narrows_private GTest::gtest_main)
# The tests spend their time in the library, so optimizing them further would only slow the build.
target_compile_options(narrows_tests PRIVATE -O1)
if(NARROWS_WITH_CUDA)
  target_sources(narrows_tests PRIVATE support/gpu/launch_log.cpp support/gpu/memory.cpp)
  target_link_libraries(narrows_tests PRIVATE CUDA::cudart_static)
  target_link_options(narrows_tests PRIVATE LINKER:--wrap=cudaLaunchKernelExC)
endif()
add_test(NAME narrows_tests COMMAND narrows_tests --gtest_brief=1)

if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
  foreach(isa IN LISTS narrows_isas)
    add_test(NAME isa_symbols_${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} "-DOBJECTS=$<TARGET_OBJECTS:narrows_${isa}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/isa_symbols.cmake)
  endforeach()
endif()
