# host_tests      the tests here on the CPU kernels, and on the CUDA ones through the harness
# gpu_tests       the same tests on a real GPU; `make gpu-tests` runs it
# algorithm_tests the choice among cuBLASLt's algorithms, with scripted answers
# operator_tests  the operators' CUDA paths, on CPU tensors
option(TORCHFP8_TEST_HARNESS "Run the CUDA kernels on the host, which needs Boost.Context" ON)
if(TORCHFP8_TEST_HARNESS AND TORCHFP8_WITH_CUDA)
  set(with_harness ON)
elseif(TORCHFP8_TEST_HARNESS)
  message(WARNING "torchfp8: the CUDA kernels are not tested, because this is a CPU-only build.")
endif()
include(dependencies.cmake)

set(csrc "${PROJECT_SOURCE_DIR}/csrc")
include_directories("${csrc}" .)
set(CMAKE_CXX_FLAGS_RELEASE "-O1")

# Spelled out, since CMake cannot order directories that each hold a libgomp.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH
  "$<TARGET_FILE_DIR:Catch2::Catch2>" "${TORCH_ROOT}/lib" ${CUDAToolkit_LIBRARY_DIR})
if(with_harness)
  list(APPEND CMAKE_INSTALL_RPATH "$<TARGET_FILE_DIR:Boost::context>")
endif()

function(add_catch_test name binary)
  add_test(NAME ${name} COMMAND ${binary} ${ARGN})
  # Leak checks need ptrace, which containers often refuse.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "ASAN_OPTIONS=detect_leaks=0;OMP_NUM_THREADS=2;OMP_WAIT_POLICY=passive")
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
list(FILTER support_sources EXCLUDE REGEX "/on_[a-z]+\\.cpp$")
add_library(test_support OBJECT ${support_sources})
target_compile_options(test_support PRIVATE -O2)
target_link_libraries(test_support PRIVATE Catch2::Catch2)

# Compiled once for both binaries. Only the code under test needs the sanitizers.
file(GLOB test_sources CONFIGURE_DEPENDS test_*.cpp)
add_library(test_cases OBJECT ${test_sources})
target_compile_options(test_cases PRIVATE -O0)
target_link_libraries(test_cases PUBLIC Catch2::Catch2WithMain)

add_library(sanitizers INTERFACE)
target_compile_options(sanitizers INTERFACE
  -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
add_library(sanitized STATIC ${host_sources} "${csrc}/cuda/gemm_plan.cpp" support/on_host.cpp)
target_link_libraries(sanitized PRIVATE sanitizers PUBLIC OpenMP::OpenMP_CXX)
target_link_options(sanitized INTERFACE -fsanitize=address,undefined)

add_executable(host_tests)
target_link_libraries(host_tests PRIVATE test_cases test_support sanitized)
add_catch_test(quantize host_tests "[quantize]")
add_catch_test(everything_else host_tests "~[quantize]")

if(TORCHFP8_WITH_CUDA)
  add_executable(gpu_tests support/on_gpu.cpp cublaslt/test_descriptors.cpp)
  set_target_properties(gpu_tests PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(gpu_tests PRIVATE test_cases test_support torchfp8_cuda)
  add_catch_test(descriptors gpu_tests "[descriptors]")  # These need no GPU.

  add_executable(algorithm_tests cublaslt/test_algorithms.cpp)
  set_target_properties(algorithm_tests PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(algorithm_tests PRIVATE torchfp8_cuda Catch2::Catch2WithMain)
  add_catch_test(algorithms algorithm_tests)
endif()

if(with_harness)
  add_library(harness STATIC harness/scheduler.cpp)
  target_compile_definitions(harness PUBLIC TORCHFP8_HOST_HARNESS)
  target_compile_options(harness PRIVATE -O2 INTERFACE -fno-strict-aliasing -Wno-unknown-pragmas)
  target_include_directories(harness SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(harness PRIVATE Boost::context)

  set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
  target_sources(sanitized PRIVATE ${cuda_kernel_sources})
  target_link_libraries(sanitized PRIVATE harness)

  add_executable(planted_faults harness/planted_faults.cpp)
  target_link_libraries(planted_faults PRIVATE harness sanitizers sanitized)
  function(expect_report fault report)
    add_catch_test(planted_${fault} planted_faults ${fault})
    set_tests_properties(planted_${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${report}")
  endfunction()
  expect_report(nothing "right results")
  expect_report(missing_barrier "wrong results")
  expect_report(unwritten_shared "wrong results")
  expect_report(global_overflow "AddressSanitizer: heap-buffer-overflow")
  expect_report(shared_overflow "AddressSanitizer: heap-buffer-overflow")
  expect_report(misaligned_load "misaligned address")
  expect_report(divergent_shuffle "harness: divergent shuffle")
  expect_report(divergent_barrier "harness: divergent barrier")
  expect_report(empty_grid "harness: invalid launch")

  # The library's own object files, but for the two that reach the CUDA runtime. One of those
  # is compiled here without it.
  file(GLOB operator_test_sources CONFIGURE_DEPENDS operators/*.cpp)
  add_executable(operator_tests ${operator_test_sources} "${csrc}/ops/support/queries.cpp")
  add_dependencies(operator_tests torchfp8)
  target_compile_options(operator_tests PRIVATE -O0)
  target_link_libraries(operator_tests PRIVATE
    "$<FILTER:$<TARGET_OBJECTS:torchfp8>,EXCLUDE,/(device|queries)\\.cpp>"
    test_support sanitized torchfp8::torch Catch2::Catch2WithMain)
  add_catch_test(operators operator_tests)
endif()
