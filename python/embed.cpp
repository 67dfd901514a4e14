// Starts Python for a program that has none, for a Python layer or a command of the package.
#include <Python.h>
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "caffe/error.hpp"
#include "caffe/util/library.hpp"

namespace {

using caffe::LibraryOf;

void Require(const PyStatus& status) {
  if (PyStatus_Exception(status) != 0)
    throw caffe::Error(std::string("cannot start Python: ") + status.err_msg);
}

void Start() {
  // Extension modules expect Python's symbols to be global.
  if (dlopen(LibraryOf(Py_None).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
    throw caffe::Error(dlerror());
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = 0;
  config.buffered_stdio = 0;  // Python is never ended, so nothing would flush them.
  // The executable's place decides which packages are seen.
  const char* chosen = std::getenv("DOPPIO_PYTHON");
  Require(PyConfig_SetBytesString(&config, &config.program_name,
                                  chosen != nullptr ? chosen : DOPPIO_PYTHON));
  Require(Py_InitializeFromConfig(&config));
  PyConfig_Clear(&config);
  PyEval_SaveThread();
}

}  // namespace

// Importing the package registers the layer type.
extern "C" void ImportCaffe() {
  if (Py_IsInitialized() == 0) Start();
  const std::filesystem::path self = LibraryOf(reinterpret_cast<void*>(ImportCaffe));
  const auto folder = self.parent_path() / "../python";
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* name = PyUnicode_DecodeFSDefault(folder.c_str());
  const bool imported = name != nullptr && PyList_Insert(PySys_GetObject("path"), 0, name) == 0 &&
                        PyImport_ImportModule("caffe") != nullptr;
  Py_XDECREF(name);
  if (!imported) PyErr_Print();
  PyGILState_Release(state);
  if (!imported) {
    throw caffe::Error(
        "Python could not import caffe, for the reason above; install NumPy for " DOPPIO_PYTHON
        ", or set DOPPIO_PYTHON to a virtual environment's python of the same version");
  }
}

// Ends Python afterwards, so that its threads finish and its temporary files go.
extern "C" int RunCommand(const std::vector<std::string>& words) {
  ImportCaffe();
  PyGILState_Ensure();
  PyObject* list = PyList_New(0);
  for (const std::string& word : words) {
    PyObject* item = PyUnicode_DecodeFSDefault(word.c_str());
    if (list == nullptr || item == nullptr || PyList_Append(list, item) != 0)
      throw std::bad_alloc();
    Py_DECREF(item);
  }
  PyObject* commands = PyImport_ImportModule("caffe.commands");
  PyObject* result =
      commands != nullptr ? PyObject_CallMethod(commands, "main", "O", list) : nullptr;
  if (result == nullptr) PyErr_Print();
  const int status = result != nullptr ? static_cast<int>(PyLong_AsLong(result)) : 1;
  return Py_FinalizeEx() == 0 ? status : 1;
}
