# Makes the targets torchfp8::torch and, in a CUDA build of torch, torchfp8::torch_cuda, from the
# torch package in TORCH_ROOT, or else the one that Python imports. Torch's own package file is not
# used: it insists on a CUDA toolkit whenever torch is a CUDA build, and it rewrites the CUDA flags.
if(NOT TORCH_ROOT)
  if(NOT Python_EXECUTABLE)
    find_package(Python REQUIRED COMPONENTS Interpreter)
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('torch').origin, end='')"
    OUTPUT_VARIABLE torch_origin ERROR_QUIET)
  cmake_path(GET torch_origin PARENT_PATH TORCH_ROOT)
endif()
if(NOT EXISTS "${TORCH_ROOT}/version.py")
  message(FATAL_ERROR "Found no torch (TORCH_ROOT is '${TORCH_ROOT}', Python is "
                      "'${Python_EXECUTABLE}'). Install torch, or set TORCH_ROOT to its folder.")
endif()

# Upgrading torch configures again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
file(READ "${TORCH_ROOT}/version.py" torch_facts)
string(REGEX MATCH "__version__ = '([^']+)'" _ "${torch_facts}")
set(TORCH_VERSION "${CMAKE_MATCH_1}")
string(REGEX MATCH "\ncuda[^=]*= '([^']+)'" _ "${torch_facts}")
set(TORCH_CUDA_VERSION "${CMAKE_MATCH_1}")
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
