# Decides whether CUDA is compiled (TORCHFP8_WITH_CUDA), and for which architectures. If it is not,
# TORCHFP8_CPU_ONLY_REASON says why.
set(TORCHFP8_WITH_CUDA OFF)
set(TORCHFP8_CPU_ONLY_REASON "")
set(TORCHFP8_NVCC_MISSING false)

if(NOT DEFINED ENV{CUDA_HOME})
  set(usual_toolkit /usr/local/cuda)
endif()
find_program(TORCHFP8_NVCC NAMES "${CMAKE_CUDA_COMPILER}" nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH
  HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS ${usual_toolkit} PATH_SUFFIXES bin)

if("$ENV{TORCHFP8_CPU_ONLY}")
  set(TORCHFP8_CPU_ONLY_REASON "TORCHFP8_CPU_ONLY was set")
elseif(NOT TORCH_CUDA_VERSION)
  set(TORCHFP8_CPU_ONLY_REASON "torch ${TORCH_VERSION} is not a CUDA build")
elseif(NOT TORCHFP8_NVCC)
  set(TORCHFP8_CPU_ONLY_REASON "nvcc was neither on PATH nor in CUDA_HOME")
  set(TORCHFP8_NVCC_MISSING true)
endif()
if(TORCHFP8_CPU_ONLY_REASON)
  message(WARNING "torchfp8: CPU-only build, because ${TORCHFP8_CPU_ONLY_REASON}.")
  return()
endif()

# Asked before CMake tries the compiler, whose failures say little.
execute_process(COMMAND "${TORCHFP8_NVCC}" --version
  OUTPUT_VARIABLE nvcc_banner COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE ".*release ([0-9]+\\.[0-9]+).*" "\\1" nvcc_version "${nvcc_banner}")
string(REGEX MATCH "^[0-9]+" torch_cuda_major "${TORCH_CUDA_VERSION}")
if(nvcc_version VERSION_LESS 12.8 OR NOT nvcc_version MATCHES "^${torch_cuda_major}\\.")
  message(FATAL_ERROR
    "${TORCHFP8_NVCC} is from CUDA ${nvcc_version}, and torch ${TORCH_VERSION} was built with CUDA "
    "${TORCH_CUDA_VERSION}. Point CUDA_HOME at a CUDA ${torch_cuda_major} toolkit (12.8 is the "
    "oldest that works), or set TORCHFP8_CPU_ONLY=1 to build without GPU support.")
endif()

# TORCH_CUDA_ARCH_LIST as torch writes it: "8.9;9.0a 12.0+PTX".
set(torch_architectures "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT torch_architectures)
  set(torch_architectures "8.9;9.0;10.0;12.0+PTX")
endif()
string(REGEX REPLACE "[ ,]+" ";" torch_architectures "${torch_architectures}")
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(entry IN LISTS torch_architectures)
  if(entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
    if(CMAKE_MATCH_3)
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual")
    endif()
  elseif(entry)
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'. Write numbers, as in '8.9;9.0+PTX'.")
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER "${TORCHFP8_NVCC}" CACHE FILEPATH "The CUDA compiler")
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(TORCHFP8_WITH_CUDA ON)
message(STATUS "torchfp8: CUDA build for ${CMAKE_CUDA_ARCHITECTURES}")
