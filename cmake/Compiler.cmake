# How everything is compiled, and where it goes.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)

if(NOT MSVC)
  # Only the kernels get -O3. There is no -march: Highway picks instructions at run time.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  # Without the two maths flags GCC leaves loops with comparisons or roots scalar.
  string(APPEND CMAKE_CXX_FLAGS
         " -Wall -Wextra -fno-trapping-math -fno-math-errno -fno-semantic-interposition")
  # Designated initialisers leave fields at their defaults on purpose.
  string(APPEND CMAKE_CXX_FLAGS " -Wno-missing-field-initializers")
  add_link_options(LINKER:--as-needed)
endif()
string(APPEND CMAKE_CXX_FLAGS " -DCAFFE_LEAN")  # Our sources need neither Boost nor CUDA.
if(SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -DNDEBUG -fno-omit-frame-pointer")
  string(APPEND CMAKE_CXX_FLAGS " -fsanitize=${SANITIZE} -fno-sanitize-recover=all")
endif()

# Relative paths let a copy of the build folder run elsewhere.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(WIN32)
  include(${CMAKE_CURRENT_LIST_DIR}/Windows.cmake)
endif()

find_program(CCACHE ccache)
if(CCACHE AND CMAKE_HOST_UNIX)
  # The base folder lets build folders share objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  # It takes -gencode for a -g, and would then tie each object to its folder.
  set(CMAKE_CUDA_COMPILER_LAUNCHER env CCACHE_NOHASHDIR=1 ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
