// Exports the bindings of module.cpp under one back end's name, KG_ENTRY_POINT. The bindings are
// slow to compile, so all instruction levels link the same object file.
#include <Python.h>

extern "C" PyObject* PyInit_kernels();

PyMODINIT_FUNC KG_ENTRY_POINT() { return PyInit_kernels(); }
