cmake_minimum_required(VERSION 3.18)
project(moe_comm LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)

# Not linked to libtorch, so that it builds in seconds and survives torch upgrades.
nanobind_add_module(_native NOMINSIZE module.cpp gemm.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
# No contraction into fused multiply-adds: every instruction set then gives the same bits.
target_compile_options(_native PRIVATE -O3 -Wall -ffp-contract=off -fno-trapping-math -fno-math-errno)
# The GEMMs stand in for a BLAS, whose bits depend on the instruction set too.
set_source_files_properties(gemm.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()
install(TARGETS _native LIBRARY DESTINATION moe_comm)
