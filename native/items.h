// Finds the memory of Python objects, without linking to the library that made them.
#pragma once

#include <nanobind/nanobind.h>

#include "table.h"

namespace gradclip {

struct DLTensor;
struct ExchangeApi;

const char* name_of(Type type);

// The items of a list, with what each will need fetched ahead: most of a walk goes on cache misses.
class Walk {
  public:
    explicit Walk(const nanobind::list& items);
    // With a reference, since a property may run code that changes the list.
    nanobind::object operator[](size_t position) const;

  private:
    const nanobind::list& items;
    nanobind::object tensor_class;  // whose instances start with a pointer to torch's TensorImpl
};

// Loops over a list that took a third of a clip of many small tensors, when they were in Python.
nanobind::object attributes(nanobind::list owners, nanobind::str name);
nanobind::set classes(nanobind::list items);

// Sorts tensors by device and dtype for the GPU engines. It reads none of their elements.
nanobind::object locate(nanobind::list items);

nanobind::object scalar(nanobind::type_object kind, double value, bool wide);

class ItemReader {
  public:
    // Raises TypeError for an item that the kernels cannot take.
    void read(nanobind::handle item, Table& table, size_t position);

  private:
    bool read_exchanged(PyObject* item);
    bool read_capsule(PyObject* item);
    bool read_dlpack(const DLTensor& tensor);
    bool read_buffer(PyObject* item);
    bool read_span(nanobind::handle item);
    bool countable() const;

    char* data = nullptr;
    Type type{};
    bool writable = true;
    std::vector<Axis> shape;

    PyTypeObject* last_class = nullptr;  // lists are mostly of one class, so it is looked up once
    const ExchangeApi* exchange = nullptr;
};

}  // namespace gradclip
