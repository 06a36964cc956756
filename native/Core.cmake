# liboversub.so: the whole runtime, free of Python, so that the driver can load it too.
set(core_sources "")
foreach(layer common driver frameworks hook insight ledger managed pager policy runtime status tiers
              trace tune)
  file(GLOB layer_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/${layer}/*.cpp")
  list(APPEND core_sources ${layer_sources})
  set_source_files_properties(${layer_sources} PROPERTIES UNITY_GROUP ${layer})
endforeach()

file(GLOB host_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/host/*.cpp")

add_library(oversub SHARED ${core_sources} ${host_sources})
# A layer is compiled as one unit, which makes installing three times faster.
set_target_properties(oversub PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_link_libraries(oversub PUBLIC oversub_options)
target_compile_options(oversub PRIVATE -fno-semantic-interposition -fno-plt)
# Callbacks into the library outlive any dlclose.
target_link_options(oversub PRIVATE -Wl,-z,nodelete -Wl,-z,defs -Wl,-z,now -Wl,-Bsymbolic-functions)
