# JetPack 5 has CMake 3.16, which lacks FindCUDAToolkit.
cmake_minimum_required(VERSION 3.16)
project(run_engine CXX)

set(roots ${TENSORRT_ROOT} $ENV{CUDA_HOME} /usr/local/cuda)
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ${roots} PATH_SUFFIXES include)
find_library(TENSORRT_LIBRARY nvinfer HINTS ${roots} PATH_SUFFIXES lib)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ${roots} PATH_SUFFIXES include)
find_library(CUDA_RUNTIME_LIBRARY cudart HINTS ${roots} PATH_SUFFIXES lib64 lib)

add_executable(run_engine run_engine.cpp)
target_compile_features(run_engine PRIVATE cxx_std_17)
target_include_directories(run_engine SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
target_link_libraries(run_engine PRIVATE ${TENSORRT_LIBRARY} ${CUDA_RUNTIME_LIBRARY} ${CMAKE_DL_LIBS})
