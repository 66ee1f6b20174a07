# Set -DTENSORRT_ROOT=DIRECTORY for a TensorRT outside the system's directories.
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TENSORRT_ROOT} PATH_SUFFIXES include)
if(NOT TENSORRT_INCLUDE_DIR)
  message(STATUS "No TensorRT headers (NvInferRuntime.h): not building the plugin")
  return()
endif()
include_directories(SYSTEM ${TENSORRT_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})

# The host has its own CUDA runtime, so nothing of ours but the two entry points may be visible.
add_library(prae_tensorrt MODULE fields.cpp library.cpp)
target_link_libraries(prae_tensorrt PRIVATE prae_cuda)
target_link_options(prae_tensorrt PRIVATE
                    -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS prae_tensorrt DESTINATION ${PRAE_LIBRARY_DIR})

add_library(prae_tensorrt_register SHARED register.cpp)
target_include_directories(prae_tensorrt_register PRIVATE ..)
target_compile_definitions(prae_tensorrt_register PRIVATE
                           PRAE_PLUGIN_FILE="$<TARGET_FILE_NAME:prae_tensorrt>")
target_link_libraries(prae_tensorrt_register PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS prae_tensorrt_register DESTINATION ${PRAE_LIBRARY_DIR})
add_custom_target(prae_tensorrt_libraries DEPENDS prae_tensorrt prae_tensorrt_register)
