# find_package(torchfp8) gives the target torchfp8::torchfp8: the operators, and libtorch with them.
if(TARGET torchfp8::torchfp8)
  return()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/Torch.cmake")

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH torchfp8_package)
file(READ "${torchfp8_package}/_build.json" torchfp8_build)
string(JSON torchfp8_built_for GET "${torchfp8_build}" torch)
if(NOT torchfp8_built_for STREQUAL TORCH_VERSION)
  message(FATAL_ERROR "torchfp8 was built for torch ${torchfp8_built_for}, and ${TORCH_ROOT} is "
                      "${TORCH_VERSION}. Set TORCH_ROOT to the former, or rebuild torchfp8.")
endif()

set(torchfp8_libraries "${torchfp8_package}/libtorchfp8.so")
if(TORCH_CUDA_VERSION)
  # These come first because they know where torch keeps the CUDA libraries.
  list(PREPEND torchfp8_libraries
    "${TORCH_ROOT}/lib/libtorch_cuda.so" "${TORCH_ROOT}/lib/libc10_cuda.so")
endif()

add_library(torchfp8::torchfp8 INTERFACE IMPORTED)
target_compile_features(torchfp8::torchfp8 INTERFACE cxx_std_20)
target_include_directories(torchfp8::torchfp8 INTERFACE "${TORCH_ROOT}/include/torch/csrc/api/include")
# Operators register as their library loads. A program names none of its symbols, so a linker that
# drops unused libraries has to be told to keep it.
target_link_libraries(torchfp8::torchfp8 INTERFACE
  -Wl,--push-state,--no-as-needed ${torchfp8_libraries} -Wl,--pop-state torchfp8::torch)
