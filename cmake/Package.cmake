# What is installed beside the libraries: a record of the build, which is checked before they are
# loaded, and the package file through which C++ programs link them.
file(CONFIGURE OUTPUT _build.json CONTENT [[{
  "torch": "@TORCH_VERSION@",
  "cpu_only_reason": "@TORCHFP8_CPU_ONLY_REASON@",
  "nvcc_missing": @TORCHFP8_NVCC_MISSING@
}
]] @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build.json" DESTINATION torchfp8)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/Torch.cmake" "${CMAKE_CURRENT_LIST_DIR}/torchfp8Config.cmake"
  DESTINATION torchfp8/cmake)
