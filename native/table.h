// A list of tensors, and the passes over all of them. It knows nothing of Python.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "layout.h"
#include "norm.h"
#include "threads.h"

namespace gradclip {

struct Tensor {
    bool present = false, writable = true, dense = true, may_repeat = false;
    Type type{Real::f32, false};
    char* data = nullptr;    // of the element at index 0
    char* lowest = nullptr;  // and of the first in memory
    int64_t count = 0, extent = 0;
    size_t first_axis = 0, rank = 0;  // in Table::axes
};

// One factor for all, or one for each.
struct Factors {
    const double* values;
    size_t step;
    double operator[](size_t i) const { return values[i * step]; }
};

struct Norms {
    std::vector<double> each;
    double total = 0, multiplier = 1;
};

using Positions = std::vector<size_t>;
using Division = std::optional<std::pair<std::optional<int64_t>, int64_t>>;  // (axis, groups)

// The methods are those of `Table` in _native.pyi.
class Table {
  public:
    Table(size_t size, Threads threads);

    void put(size_t position, char* data, Type type, bool writable, const std::vector<Axis>& shape);
    size_t size() const { return tensors.size(); }
    const Tensor& operator[](size_t position) const { return tensors.at(position); }
    const Axis* axes_of(const Tensor& tensor) const { return axes.data() + tensor.first_axis; }
    int64_t bytes() const { return total_bytes; }
    bool wide() const;
    Positions aliased() const;
    void forget();

    std::vector<Norms> measure(const std::vector<double>& orders);
    Norms total(double order);
    Positions scale(Factors first, Factors second, const Positions& left_out);
    Positions clamp(double low, double high, const Positions& left_out, bool measure);
    Positions zero_nonfinite(const Positions& left_out);

    std::vector<size_t> unit_starts(const std::vector<Division>& units) const;
    Norms measure_units(const std::vector<Division>& units);
    Positions scale_units(const std::vector<Division>& units, Factors first, Factors second,
                          const Positions& left_out);

  private:
    using Mask = std::vector<char>;
    Mask all_but(const Positions& left_out) const;

    template <class Change>
    Positions sweep(const Mask& chosen, const std::vector<double>& orders, Direction direction,
                    std::vector<Partial>& sums, Change change);
    template <class Change>
    Positions write(const Mask& chosen, bool measure, Direction direction, Change change);

    Threads threads;
    std::vector<Tensor> tensors;
    std::vector<Axis> axes;
    int64_t total_bytes = 0;

    // The 2-norms that a pass has seen. They answer a `measure` that comes straight after it.
    std::vector<std::optional<Partial>>& squares();
    std::vector<std::optional<Partial>> kept;  // empty until needed, which a drop-in never does
    bool squares_offered = false;
};

// The work that is worth handing to a thread at a time.
constexpr int64_t kTaskBytes = 128 << 10;

}  // namespace gradclip
