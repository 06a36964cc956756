file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
target_sources(oversub PRIVATE ${host_sources})
