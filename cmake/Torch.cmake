# Finds the torch that Python_EXECUTABLE imports, as the targets torchfp8::torch and, in a CUDA
# build of it, torchfp8::torch_cuda. Torch's own package file is not used: it insists on a CUDA
# toolkit whenever torch is a CUDA build, and it rewrites the CUDA flags.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -W ignore -c
          "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda or '', sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)
list(GET torch_facts 2 TORCH_CUDA_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torchfp8 needs torch 2.11 or later, and found ${TORCH_VERSION}. Upgrade torch.")
endif()

add_library(torchfp8::torch INTERFACE IMPORTED)
target_include_directories(torchfp8::torch INTERFACE "${TORCH_ROOT}/include")
target_link_libraries(torchfp8::torch INTERFACE
  "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")

if(TORCH_CUDA_VERSION)
  add_library(torchfp8::torch_cuda INTERFACE IMPORTED)
  target_link_libraries(torchfp8::torch_cuda INTERFACE "${TORCH_ROOT}/lib/libc10_cuda.so")
endif()
