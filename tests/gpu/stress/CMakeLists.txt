# The stress test. SIM_FOLDER holds the simulated driver. It runs CORE_LIBRARY, an installed
# liboversub.so, or else a build of its own, which can be sanitized.
cmake_minimum_required(VERSION 3.20)
project(oversub_stress LANGUAGES CXX)

include(../../../native/Common.cmake)
add_compile_options(-O1)
if(NOT CORE_LIBRARY)
  include(../../../native/Core.cmake)
  set(CORE_LIBRARY oversub)
endif()

add_executable(stress stress.cpp worker.cpp)
set_target_properties(stress PROPERTIES UNITY_BUILD ON)
target_link_libraries(stress PRIVATE oversub_options "${CORE_LIBRARY}" "${SIM_FOLDER}/libcuda.so")
