# What Windows needs beyond the rest: DLLs beside the programs, exported symbols, and UTF-8.

enable_language(RC)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tools)
set(CMAKE_SHARED_LIBRARY_PREFIX lib)  # Or the library's caffe.pdb would be the program's too.
set(CMAKE_IMPORT_LIBRARY_PREFIX lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _USE_MATH_DEFINES _CRT_SECURE_NO_WARNINGS
                        GLOG_NO_ABBREVIATED_SEVERITIES PROTOBUF_USE_DLLS H5_BUILT_AS_DYNAMIC_LIB)
if(MSVC)
  # That exports functions. The only variables that programs use are in protoc's code.
  set(CMAKE_WINDOWS_EXPORT_ALL_SYMBOLS ON)
  set(protoc_cpp_options dllexport_decl=CAFFE_PROTO_API:)
  set(is_caffe "$<STREQUAL:$<TARGET_PROPERTY:NAME>,caffe>")
  add_compile_definitions("CAFFE_PROTO_API=__declspec($<IF:${is_caffe},dllexport,dllimport>)")
  # GCC's pragmas and attributes are only hints, so it is no news that they are unknown.
  set(options /utf-8 /bigobj /permissive- /Zc:preprocessor /Zc:__cplusplus /wd4068 /wd5030 /wd4251)
  list(JOIN options , for_nvcc)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${options}>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${for_nvcc}>")
  add_link_options(/MANIFEST:NO)  # windows.rc has ours.
else()
  # GCC spills AVX registers as if Windows' stack were aligned for them (its bug 54412).
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wa,-muse-unaligned-vector-move,-mbig-obj>")
  string(APPEND CMAKE_SHARED_LINKER_FLAGS " -Wl,--export-all-symbols")
endif()
