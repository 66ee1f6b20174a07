# Builds the bundles' C++ runner from a checkout, for an engine of `prae-deploy build`.
cmake_minimum_required(VERSION 3.16)
project(run_engine CXX)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_subdirectory(../../prae_deploy/deploy/templates/runner runner)
