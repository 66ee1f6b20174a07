# Variables: DEEPSTREAM_ROOT, TENSORRT_INCLUDE_DIR, CUDA_INCLUDE_DIR, and PRAE_REGISTRAR, the path of
# libprae_tensorrt_register.so, which is empty for an engine of standard layers.
cmake_minimum_required(VERSION 3.16)
project(prae_deepstream CXX)

add_library(prae_deepstream MODULE parser.cpp)
target_compile_features(prae_deepstream PRIVATE cxx_std_17)
target_include_directories(prae_deepstream SYSTEM PRIVATE ${DEEPSTREAM_ROOT}/sources/includes
                           ${TENSORRT_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
if(PRAE_REGISTRAR)
  # nvinfer opens only the parser. This dependency on the adjacent library registers the plugin.
  target_link_libraries(prae_deepstream PRIVATE -Wl,--no-as-needed ${PRAE_REGISTRAR})
  set_target_properties(prae_deepstream PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
endif()
