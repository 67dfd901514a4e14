#!/bin/sh
# Fails, and says what to install, without the two tools that CMake's own checks need.
for tool in cmake "${CXX:-c++}"; do
  command -v "${tool%% *}" >/dev/null && continue
  cat >&2 <<END
Found:  no $tool
Needed: CMake 3.22 or later, and a C++20 compiler such as GCC 12
Fix:    run one of these; on Windows, Visual Studio has both, and vcpkg
        sudo apt install cmake g++
        sudo dnf install cmake gcc-c++
        brew install cmake gcc
        conda install -c conda-forge cmake cxx-compiler
END
  exit 1
done
