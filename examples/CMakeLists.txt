# A project of its own, which uses an installed narrows: cmake -S examples -B build/example -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(narrows_examples LANGUAGES CXX)

find_package(narrows 0.1 REQUIRED)

foreach(example IN ITEMS linear decode)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE narrows::narrows)
endforeach()
