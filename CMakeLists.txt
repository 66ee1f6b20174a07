cmake_minimum_required(VERSION 3.22)
project(prae_deploy LANGUAGES CXX)

option(PRAE_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(PRAE_PYTHON "Build the Python module, and install into the package" OFF)
option(PRAE_WERROR "Treat warnings as errors" OFF)
option(PRAE_TESTS "Build the test programs" OFF)
set(PRAE_SANITIZE "" CACHE STRING "Sanitizers for everything, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(PRAE_PYTHON)
  set(PRAE_LIBRARY_DIR prae_deploy)
else()
  set(PRAE_LIBRARY_DIR lib)
endif()

# Without fused multiply-add, every back end rounds alike.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
if(PRAE_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
if(PRAE_SANITIZE)
  add_compile_options(-fsanitize=${PRAE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${PRAE_SANITIZE})
endif()

add_library(prae_core STATIC plugins/core/nodes.cpp plugins/cuda/plan.cpp)
target_include_directories(prae_core PUBLIC plugins)

find_package(Threads REQUIRED)
add_library(prae_cpu STATIC plugins/cpu/batch.cpp plugins/cpu/cp_cluster.cpp
            plugins/cpu/dispatch.cpp plugins/cpu/p_nms.cpp plugins/cpu/sort.cpp)
target_link_libraries(prae_cpu PUBLIC prae_core Threads::Threads)

function(prae_add_loops name)
  add_library(prae_loops_${name} OBJECT plugins/cpu/loops.cpp)
  target_link_libraries(prae_loops_${name} PRIVATE prae_core)
  target_compile_definitions(prae_loops_${name} PRIVATE PRAE_LOOPS=${name})
  target_compile_options(prae_loops_${name} PRIVATE ${ARGN})
  target_sources(prae_cpu PRIVATE $<TARGET_OBJECTS:prae_loops_${name}>)
endfunction()

prae_add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  prae_add_loops(avx2 -mavx2 -mf16c -mbmi -mbmi2)
  prae_add_loops(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mf16c -mbmi -mbmi2)
endif()

add_library(prae_onnxruntime MODULE plugins/onnxruntime/ops.cpp)
target_link_libraries(prae_onnxruntime PRIVATE prae_cpu)
# The ops' domain is shared between sessions, so the library must outlive each of them.
target_link_options(prae_onnxruntime PRIVATE $<$<PLATFORM_ID:Linux>:-Wl,-z,nodelete>)
install(TARGETS prae_onnxruntime DESTINATION ${PRAE_LIBRARY_DIR})

if(PRAE_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(PRAE_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Orin and Hopper. The driver compiles the PTX for every other GPU from Turing on.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 87-real 90-real)
  endif()
  include(CheckLanguage)
  set(ENV{PATH} "$ENV{PATH}:${CUDAToolkit_BIN_DIR}")
  check_language(CUDA)
endif()
if(PRAE_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_library(prae_cuda STATIC plugins/cuda/launch.cu)
  target_link_libraries(prae_cuda PUBLIC prae_core CUDA::cudart_static)
  target_link_libraries(prae_onnxruntime PRIVATE prae_cuda)
  target_compile_definitions(prae_onnxruntime PRIVATE PRAE_WITH_CUDA)
  add_subdirectory(plugins/tensorrt)
else()
  message(STATUS "No CUDA 12 or later: building for the CPU only")
endif()

if(PRAE_PYTHON)
  # A wheel's build adds the component of the stable ABI, so one wheel serves Python 3.12 and later.
  find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                      plugins/python/module.cpp)
  target_link_libraries(_native PRIVATE prae_cpu)
  install(TARGETS _native DESTINATION prae_deploy)
endif()
if(SKBUILD_STATE STREQUAL "wheel")
  # CuPy compiles the kernels from these, and `prae-deploy build-plugin` the plugin.
  install(DIRECTORY plugins DESTINATION prae_deploy/sources)
  install(FILES CMakeLists.txt DESTINATION prae_deploy/sources)
endif()

if(PRAE_TESTS)
  add_subdirectory(tests/native)
endif()
