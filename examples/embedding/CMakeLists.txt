# tropc compile examples/digits.onnx -o digits
# cmake -S examples/embedding -B build -DBUNDLE=$PWD/digits && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(embedding C CXX)

set(BUNDLE "" CACHE PATH "The folder that tropc compile wrote for digits.onnx")
if(NOT EXISTS "${BUNDLE}/digits.h")
  message(FATAL_ERROR "Compile examples/digits.onnx with tropc, and give its folder as -DBUNDLE=...")
endif()
add_subdirectory("${BUNDLE}" digits)

add_executable(classify classify.c)
set_target_properties(classify PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(classify PRIVATE tropc::digits)

add_executable(batch batch.cpp)
set_target_properties(batch PROPERTIES CXX_STANDARD 11 CXX_EXTENSIONS OFF)
target_link_libraries(batch PRIVATE tropc::digits tropc_pool)
