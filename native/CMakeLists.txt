cmake_minimum_required(VERSION 3.20)
project(oversub LANGUAGES CXX)

include(Common.cmake)
include(Core.cmake)
add_subdirectory(host/malloc/preload)
add_subdirectory(entry/replay)

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS entry/python/*.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN oversub ${binding_sources})
target_link_libraries(_native PRIVATE oversub)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS oversub _native LIBRARY DESTINATION oversub)
if(SKBUILD)
  install(FILES ../oversub/_boot/oversub.pth DESTINATION .)
endif()
