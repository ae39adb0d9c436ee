#include "items.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace nb = nanobind;

namespace gradclip {

// The start of DLPack's DLPackExchangeAPI, and its DLTensor.
struct ExchangeApi {
    uint32_t major, minor;
    const void *previous, *allocate, *export_managed;
    int (*import_managed)(void* managed, PyObject** out);
    int (*describe)(void* object, struct DLTensor* out);
};

struct DLTensor {
    char* data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

namespace {

constexpr int32_t kDLPackCpu = 1, kDLPackCuda = 2, kDLPackRocm = 10;
constexpr size_t kAhead = 4;  // items, between the stages of a walk's prefetches

// A DLManagedTensorVersioned, and the one number that it holds.
struct Scalar {
    uint32_t major = 1, minor = 0;
    void* context = nullptr;
    void (*deleter)(Scalar*) = [](Scalar* scalar) { delete scalar; };
    uint64_t flags = 0;
    DLTensor tensor;
    int64_t no_axes = 0;
    union {
        float narrow;
        double wide;
    };
};

struct Known {
    Type type;
    const char *name, *buffer_format;
    uint8_t dlpack_code;
};

constexpr Known kKnown[] = {
    {{Real::f32, false}, "float32", "f", 2},   {{Real::bf16, false}, "bfloat16", nullptr, 4},
    {{Real::f16, false}, "float16", "e", 2},   {{Real::f64, false}, "float64", "d", 2},
    {{Real::f32, true}, "complex64", "Zf", 5}, {{Real::f64, true}, "complex128", "Zd", 5},
    {{Real::f16, true}, "complex32", "Ze", 5},
};

template <class Match>
bool find_type(Type& type, Match match) {
    for (const Known& known : kKnown)
        if (match(known)) return type = known.type, true;
    return false;
}

const ExchangeApi* exchange_api(PyTypeObject* type) {
    static PyObject* const name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    nb::object capsule = nb::getattr(reinterpret_cast<PyObject*>(type), name, nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    auto api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    return api->major == 1 && api->describe ? api : nullptr;
}

bool has_repeats(const nb::list& items) {
    int bits = 4;
    while (size_t{1} << bits < 4 * items.size()) ++bits;
    std::vector<PyObject*> slots(size_t{1} << bits);
    for (nb::handle item : items) {
        size_t at = reinterpret_cast<uintptr_t>(item.ptr()) * 0x9e3779b97f4a7c15ull >> (64 - bits);
        for (; slots[at]; at = (at + 1) & (slots.size() - 1))
            if (slots[at] == item.ptr()) return true;
        slots[at] = item.ptr();
    }
    return false;
}

// The number of elements, or -1 unless they fill a stretch of memory, in whatever order.
int64_t dense_length(const DLTensor& tensor) {
    if (tensor.rank && !tensor.strides) return -1;
    int64_t length = 1;
    bool contiguous = true;
    for (int i = tensor.rank; i--; length *= tensor.shape[i])
        contiguous &= tensor.shape[i] == 1 || tensor.strides[i] == length;
    if (contiguous || !length) return length;
    for (int64_t reach = 1; reach < length;) {
        int i = 0;
        while (i < tensor.rank && (tensor.shape[i] == 1 || tensor.strides[i] != reach)) ++i;
        if (i == tensor.rank) return -1;
        reach *= tensor.shape[i];
    }
    return length;
}

// Whether it holds real floating-point numbers, on a device whose pointers are addresses.
bool is_addressable(const DLTensor& tensor) {
    const int32_t device = tensor.device_type;
    Type type;
    return (device == kDLPackCpu || device == kDLPackCuda || device == kDLPackRocm) &&
           tensor.lanes == 1 && find_type(type, [&](const Known& known) {
               return known.dlpack_code == tensor.code && known.type.size() * 8 == tensor.bits;
           }) && !type.complex;
}

// The tensors of one device and dtype.
struct Group {
    DLTensor first;
    std::vector<int64_t> rows, addresses;

    bool takes(const DLTensor& tensor) const {
        return tensor.device_type == first.device_type && tensor.device_id == first.device_id &&
               tensor.code == first.code && tensor.bits == first.bits && tensor.lanes == 1;
    }

    void add_row(size_t position, int64_t length, int64_t address) {
        rows.push_back(position);
        rows.push_back(length);
        addresses.push_back(address);
    }
};

nb::bytes as_bytes(const std::vector<int64_t>& values) {
    return nb::bytes(values.data(), values.size() * sizeof(int64_t));
}

// Sorts by radix, since addresses come in no order, and std::sort would miss half its branches.
bool any_overlap(std::vector<std::pair<int64_t, int64_t>>& extents) {
    uint64_t differing = 0;
    for (auto extent : extents) differing |= extent.first ^ extents[0].first;
    auto sorted = extents;
    for (int shift = 0; shift < 64 && differing >> shift; shift += 8) {
        shift += __builtin_ctzll(differing >> shift);
        uint32_t starts[257] = {};
        for (auto extent : extents) ++starts[(uint64_t(extent.first) >> shift & 255) + 1];
        std::partial_sum(starts, starts + 257, starts);
        for (auto extent : extents) sorted[starts[uint64_t(extent.first) >> shift & 255]++] = extent;
        extents.swap(sorted);
    }
    auto overlap = [](auto a, auto b) { return b.first < a.second; };
    return std::adjacent_find(extents.begin(), extents.end(), overlap) != extents.end();
}

// What follows an object's header, or null. In a tensor, it points to the real one.
const char* first_field(PyObject* item) {
    const char* field = nullptr;
    if (size_t(Py_TYPE(item)->tp_basicsize) >= sizeof(PyObject) + sizeof field)
        std::memcpy(&field, item + 1, sizeof field);
    return field;
}

// A prefetch does no harm at any address, but at null it costs a walk of the page tables.
void prefetch(const void* start, size_t bytes) {
    for (size_t at = 0; start && at < bytes; at += 64)
        __builtin_prefetch(reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(start) + at));
}

}  // namespace

// Only a field that `_cdata` confirms to be a pointer is followed. Older versions put a flag there.
Walk::Walk(const nb::list& items) : items(items) {
    if (items.size() < 8 * kAhead) return;
    nb::object item = items[items.size() / 2];
    uintptr_t address;
    if (nb::try_cast(nb::getattr(item, "_cdata", nb::none()), address, false) && address &&
        address == reinterpret_cast<uintptr_t>(first_field(item.ptr())))
        tensor_class = nb::borrow(item.type());
}

// Three stages, each a pointer further on. The third takes a quarter off reading each `.grad`.
nb::object Walk::operator[](size_t position) const {
    const size_t left = items.size() - position;
    PyObject** at = &PyList_GET_ITEM(items.ptr(), position);
    if (left > 3 * kAhead) prefetch(at[3 * kAhead], 1);
    if (left > 2 * kAhead) prefetch(first_field(at[2 * kAhead]), 192);
    if (left > kAhead && tensor_class.is(nb::handle(at[kAhead]).type()))
        if (const char* tensor = first_field(at[kAhead])) {
            const void* fields[4];  // the last two point to its storage and its autograd record
            std::memcpy(fields, tensor, sizeof fields);
            prefetch(fields[2], 64), prefetch(fields[3], 64);
        }
    return nb::borrow(*at);
}

nb::object attributes(nb::list owners, nb::str name) {
    if (has_repeats(owners)) return nb::none();
    nb::list found;
    const Walk walk(owners);
    for (size_t i = 0; i < owners.size(); ++i) found.append(nb::getattr(walk[i], name));
    return found;
}

nb::set classes(nb::list items) {
    nb::set found;
    nb::handle last;
    for (size_t i = 0; i < items.size(); ++i)
        if (nb::handle type = nb::handle(PyList_GET_ITEM(items.ptr(), i)).type(); !type.is(last))
            found.add(last = type);
    return found;
}

nb::object locate(nb::list items) {
    std::vector<Group> groups;
    std::vector<size_t> missing;
    std::vector<std::pair<int64_t, int64_t>> extents;
    extents.reserve(items.size());
    PyTypeObject* last_class = nullptr;
    const ExchangeApi* api = nullptr;
    const Walk walk(items);
    for (size_t i = 0; i < items.size(); ++i) {
        nb::object item = walk[i];
        if (item.is_none()) {
            missing.push_back(i);
            continue;
        }
        if (Py_TYPE(item.ptr()) != last_class) api = exchange_api(last_class = Py_TYPE(item.ptr()));
        DLTensor tensor;
        if (!api || api->describe(item.ptr(), &tensor) != 0) {
            PyErr_Clear();
            return nb::none();
        }
        auto group = groups.begin();
        while (group != groups.end() && !group->takes(tensor)) ++group;
        if (group == groups.end() && !is_addressable(tensor)) return nb::none();
        const int64_t length = dense_length(tensor);
        if (length == 0) {
            missing.push_back(i);
            continue;
        }
        if (length < 0 || !tensor.data) return nb::none();
        if (group == groups.end()) group = groups.insert(group, Group{tensor, {}, {}});
        const int64_t address = reinterpret_cast<intptr_t>(tensor.data + tensor.byte_offset);
        group->add_row(i, length, address);
        extents.emplace_back(address, address + length * (tensor.bits / 8));
    }
    if (groups.empty()) return nb::none();
    nb::list found;
    for (Group& group : groups) {
        const size_t count = group.addresses.size();
        nb::object positions = nb::steal(PyList_New(count)), tensors = nb::steal(PyList_New(count));
        if (!positions || !tensors) throw nb::python_error();
        for (size_t k = 0; k < count; ++k) {
            const size_t position = group.rows[2 * k];
            PyList_SET_ITEM(positions.ptr(), k, nb::int_(position).release().ptr());
            PyList_SET_ITEM(tensors.ptr(), k, nb::object(items[position]).release().ptr());
        }
        for (size_t position : std::exchange(missing, {})) group.add_row(position, 0, 0);
        found.append(
            nb::make_tuple(positions, tensors, as_bytes(group.rows), as_bytes(group.addresses)));
    }
    return nb::make_tuple(found, any_overlap(extents));
}

nb::object scalar(nb::type_object kind, double value, bool wide) {
    const ExchangeApi* api = exchange_api(reinterpret_cast<PyTypeObject*>(kind.ptr()));
    if (!api || !api->import_managed) return nb::none();
    Scalar* made = new Scalar;
    if (wide) made->wide = value;
    else made->narrow = float(value);
    char* data = reinterpret_cast<char*>(&made->wide);
    const uint8_t bits = wide ? 64 : 32;
    made->tensor = {data, kDLPackCpu, 0, 0, 2, bits, 1, &made->no_axes, &made->no_axes, 0};
    PyObject* tensor;
    if (api->import_managed(made, &tensor) != 0) throw nb::python_error();  // it takes `made` over
    return nb::steal(tensor);
}

const char* name_of(Type type) {
    for (const Known& known : kKnown)
        if (known.type.real == type.real && known.type.complex == type.complex) return known.name;
    return "unknown";
}

void ItemReader::read(nb::handle item, Table& table, size_t position) {
    if (Py_TYPE(item.ptr()) != last_class)
        exchange = exchange_api(last_class = Py_TYPE(item.ptr()));
    bool understood = exchange                           ? read_exchanged(item.ptr())
                      : PyCapsule_CheckExact(item.ptr()) ? read_capsule(item.ptr())
                      : PyTuple_Check(item.ptr())        ? read_span(item)
                                                         : read_buffer(item.ptr());
    if (!understood || !countable()) {
        PyErr_Clear();
        throw nb::type_error("The kernels cannot read this tensor's memory.");
    }
    table.put(position, data, type, writable, shape);
}

bool ItemReader::read_exchanged(PyObject* item) {
    DLTensor tensor;
    return exchange->describe(item, &tensor) == 0 && read_dlpack(tensor);
}

// The capsule is only looked into, so it still frees what it holds.
bool ItemReader::read_capsule(PyObject* item) {
    auto tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(item, "dltensor"));
    return tensor && read_dlpack(*tensor);
}

bool ItemReader::read_dlpack(const DLTensor& tensor) {
    if (tensor.device_type != kDLPackCpu || tensor.lanes != 1 || (tensor.rank && !tensor.strides))
        return false;
    auto match = [&](const Known& known) {
        return known.dlpack_code == tensor.code && known.type.size() * 8 == tensor.bits;
    };
    if (!find_type(type, match)) return false;
    data = tensor.data ? tensor.data + tensor.byte_offset : nullptr;
    writable = true;
    shape.resize(tensor.rank);
    for (int i = 0; i < tensor.rank; ++i)
        shape[i] = {tensor.shape[i], tensor.strides[i] * (tensor.bits / 8)};
    return true;
}

bool ItemReader::read_buffer(PyObject* item) {
    Py_buffer view;
    if (PyObject_GetBuffer(item, &view, PyBUF_RECORDS_RO) != 0) return false;
    bool known = view.format && view.strides && find_type(type, [&](const Known& known) {
                     return known.buffer_format && !std::strcmp(known.buffer_format, view.format);
                 });
    data = static_cast<char*>(view.buf);
    writable = !view.readonly;
    shape.clear();
    for (int i = 0; known && i < view.ndim; ++i) shape.push_back({view.shape[i], view.strides[i]});
    PyBuffer_Release(&view);
    return known;
}

bool ItemReader::read_span(nb::handle item) {
    if (nb::len(item) != 5) return false;
    nb::tuple span = nb::borrow<nb::tuple>(item), lengths, strides;
    uintptr_t address;
    const char* name;
    if (!nb::try_cast(span[0], address) || !nb::try_cast(span[1], lengths) ||
        !nb::try_cast(span[2], strides) || !nb::try_cast(span[3], name) ||
        !nb::try_cast(span[4], writable) || lengths.size() != strides.size())
        return false;
    data = reinterpret_cast<char*>(address);
    shape.resize(lengths.size());
    for (size_t i = 0; i < shape.size(); ++i)
        if (!nb::try_cast(lengths[i], shape[i].length) ||
            !nb::try_cast(strides[i], shape[i].stride))
            return false;
    return find_type(type, [&](const Known& known) { return !std::strcmp(known.name, name); });
}

// Whether the size in bytes fits an integer, and there is memory for it.
bool ItemReader::countable() const {
    int64_t bytes = type.size();
    for (Axis axis : shape)
        if (axis.length < 0 || __builtin_mul_overflow(bytes, axis.length, &bytes)) return false;
    return data || bytes == 0;
}

}  // namespace gradclip
