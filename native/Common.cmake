# Compiler settings and CUDA headers, shared by the product and the native tests.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(OVERSUB_WERROR "Treat warnings as errors" OFF)
set(OVERSUB_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address or thread")

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import sys; print(';'.join(p + '/nvidia/cu13/include' for p in sys.path if p), end='')"
  OUTPUT_VARIABLE wheel_include_dirs)
find_path(OVERSUB_CUDA_INCLUDE cuda.h PATHS ${wheel_include_dirs} NO_DEFAULT_PATH)
find_path(OVERSUB_CUPTI_INCLUDE generated_cuda_meta.h PATHS ${wheel_include_dirs} NO_DEFAULT_PATH)
if(NOT OVERSUB_CUDA_INCLUDE OR NOT OVERSUB_CUPTI_INCLUDE)
  message(FATAL_ERROR "CUDA headers not found: pip install nvidia-cuda-runtime nvidia-cuda-cupti")
endif()

add_library(oversub_options INTERFACE)
target_include_directories(oversub_options INTERFACE "${CMAKE_CURRENT_LIST_DIR}")
target_include_directories(oversub_options SYSTEM INTERFACE "${OVERSUB_CUDA_INCLUDE}"
                                                            "${OVERSUB_CUPTI_INCLUDE}")
target_compile_options(oversub_options INTERFACE -Wall -Wextra -Wshadow
                       -Wno-missing-field-initializers $<$<BOOL:${OVERSUB_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12[.]")
  # It sees overlapping copies in its own `"text" + std::string` (GCC bug 105329).
  target_compile_options(oversub_options INTERFACE -Wno-restrict)
endif()
target_link_libraries(oversub_options INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
if(OVERSUB_SANITIZE)
  target_compile_options(oversub_options INTERFACE -fsanitize=${OVERSUB_SANITIZE} -g1
                                                   -fno-omit-frame-pointer)
  # With a sanitizer, GCC takes an empty std::optional for uninitialised. Other builds check it.
  target_compile_options(oversub_options INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_link_options(oversub_options INTERFACE -fsanitize=${OVERSUB_SANITIZE})
endif()
