# The simulated driver: libcuda.so.1 and libcupti.so.13, chosen with LD_LIBRARY_PATH.
cmake_minimum_required(VERSION 3.20)
project(oversub_sim LANGUAGES CXX)

if(NOT TARGET oversub_options)
  include(../../native/Common.cmake)
endif()

file(GLOB sources CONFIGURE_DEPENDS api/*.cpp model/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)
add_library(sim_kernels OBJECT ${kernel_sources})
add_library(sim_cuda SHARED ${sources})
target_link_libraries(sim_cuda PRIVATE sim_kernels)
set_target_properties(sim_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(sim_cuda sim_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_library(sim_cupti SHARED cupti.cpp)
target_link_libraries(sim_cupti PRIVATE sim_cuda)
set_target_properties(sim_cupti PROPERTIES OUTPUT_NAME cupti SOVERSION 13)

add_library(injection_probe SHARED injection_probe.cpp)

foreach(library sim_cuda sim_kernels sim_cupti injection_probe)
  target_include_directories(${library} PRIVATE .)
  target_link_libraries(${library} PRIVATE oversub_options)
  target_compile_options(${library} PRIVATE -O1 -g1 -fvisibility=hidden)
  # Stream threads outlive any dlclose.
  target_link_options(${library} PRIVATE -Wl,-z,nodelete -Wl,-z,defs)
endforeach()

# The kernels loop over private buffers, which ThreadSanitizer would slow tenfold for nothing.
add_library(kernel_options INTERFACE)
target_compile_options(kernel_options INTERFACE -O3 -fno-sanitize=thread)
target_link_libraries(sim_kernels PRIVATE kernel_options)
