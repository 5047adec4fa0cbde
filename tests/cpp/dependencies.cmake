# Catch2 3 and Boost.Context: installed ones, else conda-forge's if micromamba is at hand, else
# their sources. Only the tests need them.
include(FetchContent)
set(TORCHFP8_CONDA_PREFIX "${CMAKE_BINARY_DIR}/conda" CACHE PATH "Where micromamba installs")
list(APPEND CMAKE_PREFIX_PATH "${TORCHFP8_CONDA_PREFIX}")

macro(find_test_dependencies)
  set(missing "")
  find_package(Catch2 3 CONFIG QUIET)
  if(NOT Catch2_FOUND)
    list(APPEND missing catch2>=3)
  endif()
  if(with_harness)
    find_package(Boost 1.74 CONFIG QUIET COMPONENTS context)
    if(NOT TARGET Boost::context)
      list(APPEND missing libboost-devel)
    endif()
  endif()
endmacro()

find_test_dependencies()
find_program(MICROMAMBA micromamba)
if(missing AND MICROMAMBA)
  set(verb create)
  if(EXISTS "${TORCHFP8_CONDA_PREFIX}/conda-meta")
    set(verb install)
  endif()
  execute_process(
    COMMAND "${MICROMAMBA}" ${verb} -q -y -p "${TORCHFP8_CONDA_PREFIX}" -c conda-forge ${missing}
    COMMAND_ERROR_IS_FATAL ANY)
  find_test_dependencies()
endif()

if(NOT Catch2_FOUND)
  FetchContent_Declare(Catch2 SYSTEM
    URL https://github.com/catchorg/Catch2/archive/refs/tags/v3.8.1.tar.gz)
  FetchContent_MakeAvailable(Catch2)
endif()
if(with_harness AND NOT TARGET Boost::context)
  set(BOOST_INCLUDE_LIBRARIES context)
  FetchContent_Declare(Boost SYSTEM
    URL https://github.com/boostorg/boost/releases/download/boost-1.87.0/boost-1.87.0-cmake.tar.xz)
  FetchContent_MakeAvailable(Boost)
endif()

# conda-forge's libraries may need a newer C++ runtime than the compiler's. Theirs lies beside
# them, and is the one found at run time.
add_link_options(LINKER:--allow-shlib-undefined)
