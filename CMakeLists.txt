# The one definition of the extension's sources and flags. ddpsync/_build.py drives it, both for
# `pip install` and for a build at first import.
cmake_minimum_required(VERSION 3.24)
project(ddpsync LANGUAGES CXX)

# find_package(Torch) fails on a CUDA wheel without a toolkit, so we ask torch itself.
set(DDPSYNC_PYTHON python3 CACHE STRING "The Python whose torch to build against")
execute_process(
  COMMAND "${DDPSYNC_PYTHON}" "${PROJECT_SOURCE_DIR}/csrc/describe_torch.py"
  OUTPUT_FILE "${PROJECT_BINARY_DIR}/torch.cmake" COMMAND_ERROR_IS_FATAL ANY)
include("${PROJECT_BINARY_DIR}/torch.cmake")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD ${TORCH_CXX_STANDARD})
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# CUDA depends on nvcc and on torch's build, never on a visible GPU: people build on login nodes.
if(TORCH_CUDA_MAJOR)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()

# torch's headers cost 20 s a file, so the files that include them compile as two units.
set(core_sources csrc/core/broadcast.cpp csrc/core/channel.cpp csrc/core/cuts.cpp csrc/core/pack.cpp
                 csrc/core/tree.cpp csrc/core/trim.cpp csrc/data/payload.cpp csrc/data/records.cpp
                 csrc/data/entries.cpp csrc/data/transport.cpp csrc/core/all_reduce.cpp
                 csrc/core/contents.cpp csrc/binding.cpp)
set(support_sources csrc/core/gpu.cpp csrc/core/host_memory.cpp csrc/core/random.cpp
                    csrc/core/upload.cpp)
set_source_files_properties(${core_sources} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${support_sources} PROPERTIES UNITY_GROUP support)
add_library(_C MODULE ${core_sources} ${support_sources}
            csrc/copy/cpu.cpp csrc/core/message.cpp csrc/core/thread_list.cpp csrc/data/arena.cpp
            csrc/data/checksum.cpp csrc/data/forks.cpp)
set_target_properties(_C PROPERTIES PREFIX "" UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                                    SKIP_BUILD_RPATH ON)

target_include_directories(_C PRIVATE csrc)
# torch's own pybind11 must come first: another copy cannot receive a ProcessGroup.
target_include_directories(_C SYSTEM PRIVATE "${TORCH_ROOT}/include"
                           "${TORCH_ROOT}/include/torch/csrc/api/include" "${PYTHON_INCLUDE}")
target_compile_definitions(_C PRIVATE ${TORCH_DEFINITIONS})
# at::parallel_for is inline OpenMP. Its runtime is torch's, so none is linked.
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-plt>"
                       "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fopenmp>")
target_link_directories(_C PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(_C PRIVATE c10 torch_cpu torch_python)

if(TORCH_CUDA_MAJOR AND CMAKE_CUDA_COMPILER_VERSION MATCHES "^${TORCH_CUDA_MAJOR}\\.")
  target_sources(_C PRIVATE csrc/copy/gpu.cu)
  set_target_properties(_C PROPERTIES CUDA_STANDARD 17)
  target_compile_definitions(_C PRIVATE DDPSYNC_CUDA)
  target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(_C PRIVATE c10_cuda)
endif()
