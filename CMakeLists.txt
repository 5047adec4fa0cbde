cmake_minimum_required(VERSION 3.25)
project(torchfp8 LANGUAGES CXX)

option(TORCHFP8_BUILD_TESTS "Build the Catch2 tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/Torch.cmake)
include(cmake/Cuda.cmake)

# Contracting a multiply and an add would change roundings that must equal CUDA's.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")

# Everything that needs neither torch nor the CUDA toolkit.
file(GLOB host_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp)
add_library(torchfp8_host STATIC ${host_sources} csrc/cuda/gemm_plan.cpp)
target_include_directories(torchfp8_host PUBLIC csrc)
target_link_libraries(torchfp8_host PUBLIC OpenMP::OpenMP_CXX)

# The operators. This library has no Python in it, so C++ programs link it too.
file(GLOB_RECURSE operator_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
add_library(torchfp8 SHARED ${operator_sources})
target_link_libraries(torchfp8 PRIVATE torchfp8_host torchfp8::torch)
# torch's headers take most of a file's time, so files are compiled in batches, and no two may
# define the same name. The operators' tests replace the two files that stay apart.
set_target_properties(torchfp8 PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
set_property(SOURCE csrc/ops/support/device.cpp csrc/ops/support/queries.cpp
  PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

if(TORCHFP8_WITH_CUDA)
  file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(torchfp8_cuda STATIC ${cuda_kernel_sources} csrc/cuda/cublaslt.cpp)
  set_target_properties(torchfp8_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_compile_options(torchfp8_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  # The shared runtime is the one that torch has loaded. It opens the driver only when first used.
  target_link_libraries(torchfp8_cuda PUBLIC torchfp8_host CUDA::cudart CUDA::cublasLt)

  set_target_properties(torchfp8 PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(torchfp8 PRIVATE torchfp8_cuda torchfp8::torch_cuda)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  set_property(SOURCE csrc/ops/support/device.cpp csrc/ops/support/queries.cpp
    APPEND PROPERTY COMPILE_DEFINITIONS
    TORCHFP8_WITH_CUDA TORCHFP8_CUDA_ARCHITECTURES="${architectures}")
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/python/module.cpp)
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE torchfp8)

# Python imports torch first, which loads every other library that these two need.
set_target_properties(torchfp8 _C PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS torchfp8 _C LIBRARY DESTINATION torchfp8)
include(cmake/Package.cmake)

if(TORCHFP8_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
