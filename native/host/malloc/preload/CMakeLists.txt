# Preloaded, so it comes before the program's own libraries: it must not bring in a libstdc++.
add_library(oversub_malloc MODULE shim.cpp)
target_link_libraries(oversub_malloc PRIVATE oversub_options)
target_compile_options(oversub_malloc PRIVATE -O2 -fno-builtin -fno-exceptions -U_FORTIFY_SOURCE)
target_link_options(oversub_malloc PRIVATE -Wl,--as-needed -Wl,-z,defs -Wl,-z,now
                    -Wl,-Bsymbolic-functions)
install(TARGETS oversub_malloc LIBRARY DESTINATION oversub)
