# The program behind `oversub tune`. It exports its own threads, clock, disk and driver, and
# liboversub.so finds those before the system's.
file(GLOB replay_sources CONFIGURE_DEPENDS *.cpp)
add_executable(oversub_replay ${replay_sources})
set_target_properties(oversub_replay PROPERTIES OUTPUT_NAME oversub-replay ENABLE_EXPORTS ON
                                                UNITY_BUILD ON INSTALL_RPATH "$ORIGIN")
target_link_libraries(oversub_replay PRIVATE oversub)
install(TARGETS oversub_replay RUNTIME DESTINATION oversub)
