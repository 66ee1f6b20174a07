add_library(emulated_letterbox MODULE emulated_letterbox.cpp)
target_link_libraries(emulated_letterbox PRIVATE prae_cuda_emulated)

set(headers ${PROJECT_SOURCE_DIR}/.cache/tensorrt/include)  # From fetch.py.
set(binding ${PROJECT_SOURCE_DIR}/plugins/tensorrt)
if(NOT EXISTS ${headers})
  return()
endif()
include_directories(SYSTEM ${headers})

add_library(emulated_plugin MODULE ${binding}/fields.cpp ${binding}/library.cpp)
add_executable(emulated_plugin_driver driver.cpp)
add_library(python_plugin_driver MODULE driver.cpp)
foreach(target emulated_plugin emulated_plugin_driver python_plugin_driver)
  target_include_directories(${target} BEFORE PRIVATE mocks)
  target_link_libraries(${target} PRIVATE prae_harness prae_cuda_emulated ${CMAKE_DL_LIBS})
endforeach()
target_link_options(emulated_plugin PRIVATE -Wl,--version-script=${binding}/exports.map)

add_executable(registry_host registry_host.cpp)
target_include_directories(registry_host BEFORE PRIVATE mocks ../native/shim)
target_link_libraries(registry_host PRIVATE ${CMAKE_DL_LIBS})

if(TARGET prae_cuda)
  add_executable(gpu_plugin_driver driver.cpp)
  target_link_libraries(gpu_plugin_driver PRIVATE prae_harness CUDA::cudart_static)
endif()
