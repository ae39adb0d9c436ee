#include "table.h"

#include <cmath>
#include <stdexcept>

#include "kernel_sets.h"

namespace gradclip {
namespace {

constexpr int64_t kMostPieces = 256;  // of one tensor, so that memory does not grow with its size

// Where the cuts fall depends on the tensor alone, and sums are joined in order. That is why a
// result has the same bits for any number of threads.
struct Piece {
    size_t tensor;
    int64_t begin, end;
    bool changed;
};

struct Plan {
    std::vector<Piece> pieces;
    std::vector<size_t> tasks;  // where each ends in `pieces`
    int64_t bytes = 0;

    Plan(const std::vector<Tensor>& tensors, const std::vector<char>& chosen) {
        pieces.reserve(tensors.size());
        int64_t assigned = 0;
        for (size_t i = 0; i < tensors.size(); ++i) {
            if (!chosen[i]) continue;
            const int64_t count = tensors[i].count, size = tensors[i].type.size();
            const int64_t blocks = count * size / (kBlockBytes * kMostPieces) + 1;
            const int64_t step = (blocks * kBlockBytes) >> __builtin_ctzll(size);
            for (int64_t begin = 0; begin < count; begin += step) {
                pieces.push_back({i, begin, std::min(begin + step, count), false});
                bytes += (pieces.back().end - begin) * size;
                if (bytes - assigned >= kTaskBytes)
                    tasks.push_back(pieces.size()), assigned = bytes;
            }
        }
        if (bytes > assigned) tasks.push_back(pieces.size());
    }
};

// 0 for any other layout.
int64_t bytes_if_contiguous(const std::vector<Axis>& shape, int64_t bytes) {
    for (size_t i = shape.size(); i--; bytes *= shape[i].length)
        if (shape[i].stride != bytes && shape[i].length != 1) return 0;
    return bytes;
}

// A small tensor is over before its own prefetches arrive, and a larger one would start with a wait
// in each of its four streams.
__attribute__((always_inline)) inline void prefetch_start(const Tensor& tensor) {
    const bool streams = tensor.extent >= int64_t(kLongRun);
    const int64_t gap = std::min(tensor.extent, kBlockBytes) / 4;
    for (int64_t line = 0; line < std::min<int64_t>((tensor.extent + 63) / 64, 16); ++line)
        __builtin_prefetch(tensor.lowest + (streams ? line % 4 * gap + line / 4 * 64 : line * 64));
}

constexpr auto kNoChange = [](size_t, char*, int64_t) { return false; };

void check_order(double p) {
    if (!(p > 0)) throw std::invalid_argument("The order of a norm must be above 0.");
}

Norms finish(const Partial* sums, size_t count, size_t step, double p, bool with_each) {
    Partial finite, faulty;
    for (size_t i = 0; i < count; ++i)
        (sums[i * step].finite() ? finite : faulty).add(sums[i * step], p);
    const Wide total = finite.norm(p);
    const int excess = total.excess();
    Norms norms{
        {}, faulty.finite() ? total.over(excess) : std::fabs(faulty.high), std::ldexp(1.0, excess)};
    if (!with_each) return norms;
    norms.each.resize(count);
    for (size_t i = 0; i < count; ++i) norms.each[i] = sums[i * step].norm(p).over(excess);
    return norms;
}

}  // namespace

Table::Table(size_t size, Threads threads) : threads(threads), tensors(size) {
    axes.reserve(2 * size);
}

void Table::put(size_t position, char* data, Type type, bool writable,
                const std::vector<Axis>& shape) {
    Tensor& tensor = tensors.at(position);
    const int64_t size = type.size();
    total_bytes -= tensor.count * tensor.type.size();
    if (const int64_t bytes = bytes_if_contiguous(shape, size)) {
        const int64_t count = bytes >> __builtin_ctzll(size);
        tensor = {true, writable, true,  false,       type,        data,
                  data, count,    bytes, axes.size(), shape.size()};
    } else {
        const Layout layout(data, size, shape.data(), shape.size());
        tensor = {true,        writable,    layout.dense(), layout.may_repeat(), type,
                  data,        layout.data, layout.count,   layout.extent(),     axes.size(),
                  shape.size()};
    }
    total_bytes += tensor.count * size;
    for (const Axis& axis : shape) axes.push_back(axis);
    if (!kept.empty()) kept[position].reset();
}

std::vector<std::optional<Partial>>& Table::squares() {
    kept.resize(size());
    return kept;
}

bool Table::wide() const {
    return std::any_of(tensors.begin(), tensors.end(),
                       [](const Tensor& tensor) { return tensor.type.real == Real::f64; });
}

void Table::forget() { kept.clear(); }

Positions Table::aliased() const {
    std::vector<std::pair<uintptr_t, size_t>> starts;
    starts.reserve(size());
    for (size_t i = 0; i < size(); ++i)
        if (tensors[i].count)
            starts.emplace_back(reinterpret_cast<uintptr_t>(tensors[i].lowest), i);
    std::sort(starts.begin(), starts.end(), [](auto a, auto b) { return a.first < b.first; });
    Positions found;
    uintptr_t reached = 0;
    for (size_t k = 0; k < starts.size(); ++k) {
        auto [start, i] = starts[k];
        const uintptr_t end = start + tensors[i].extent;
        bool overlaps = start < reached || (k + 1 < starts.size() && starts[k + 1].first < end);
        if (overlaps || tensors[i].may_repeat || !tensors[i].writable) found.push_back(i);
        reached = std::max(reached, end);
    }
    return found;
}

Table::Mask Table::all_but(const Positions& left_out) const {
    Mask mask(size(), true);
    for (size_t i : left_out) mask.at(i) = false;
    return mask;
}

// One pass: change(position, data, reals) on each block, and then its norms, which go to
// sums[position * orders + order]. Returns the tensors that changed.
template <class Change>
Positions Table::sweep(const Mask& chosen, const std::vector<double>& orders, Direction direction,
                       std::vector<Partial>& sums, Change change) {
    Plan plan(tensors, chosen);
    const size_t n = orders.size();
    std::vector<Partial> parts(plan.pieces.size() * n);
    auto run_piece = [&](size_t number) {
        Piece& piece = plan.pieces[number];
        const Tensor& tensor = tensors[piece.tensor];
        auto visit = [&](char* data, int64_t count) {
            bool changed = change(piece.tensor, data, count * tensor.type.parts());
            for (size_t k = 0; k < n; ++k)
                parts[number * n + k].add(measure_block(tensor.type, data, count, orders[k]),
                                          orders[k]);
            return changed;
        };
        const int64_t size = tensor.type.size();
        if (tensor.dense ? each_dense_block(tensor.lowest, size, piece.begin, piece.end, visit)
                         : each_block({tensor.data, size, axes_of(tensor), tensor.rank},
                                      piece.begin, piece.end, visit))
            piece.changed = true;
    };
    run_tasks(threads, plan.tasks.size(), plan.bytes, direction, [&](size_t task) {
        for (size_t number = task ? plan.tasks[task - 1] : 0; number < plan.tasks[task]; ++number) {
            const size_t next = number + (plan.pieces[number].end < 1024 ? 2 : 1);
            if (next < plan.pieces.size() && plan.pieces[next].begin == 0)
                prefetch_start(tensors[plan.pieces[next].tensor]);
            run_piece(number);
        }
    });

    Positions changed;
    changed.reserve(size());
    sums.assign(size() * n, {});
    for (size_t number = 0; number < plan.pieces.size(); ++number) {
        const Piece& piece = plan.pieces[number];
        for (size_t k = 0; k < n; ++k)
            sums[piece.tensor * n + k].add(parts[number * n + k], orders[k]);
        if (piece.changed && (changed.empty() || changed.back() != piece.tensor))
            changed.push_back(piece.tensor);
    }
    return changed;
}

template <class Change>
Positions Table::write(const Mask& chosen, bool measure, Direction direction, Change change) {
    for (size_t i = 0; i < size(); ++i)
        if (chosen[i] && tensors[i].count && !tensors[i].writable)
            throw std::invalid_argument("A read-only tensor cannot be written.");
    std::vector<Partial> sums;
    Positions changed = sweep(chosen, std::vector<double>(measure, 2.0), direction, sums, change);
    if (!kept.empty())
        for (size_t i : changed) kept[i].reset();
    for (size_t i = 0; i < sums.size(); ++i)
        if (chosen[i]) squares()[i] = sums[i];
    squares_offered = true;
    return changed;
}

Norms Table::total(double order) {
    check_order(order);
    std::vector<Partial> sums;
    sweep(Mask(size(), true), {order}, Direction::forward, sums, kNoChange);
    return finish(sums.data(), size(), 1, order, false);
}

std::vector<Norms> Table::measure(const std::vector<double>& orders) {
    for (double p : orders) check_order(p);
    auto& known = squares();
    const size_t n = orders.size();
    Mask unknown(size(), true);
    if (std::exchange(squares_offered, false) && n == 1 && orders[0] == 2)
        for (size_t i = 0; i < size(); ++i) unknown[i] = !known[i];
    std::vector<Partial> sums;
    sweep(unknown, orders, Direction::forward, sums, kNoChange);

    std::vector<Norms> results;
    for (size_t k = 0; k < n; ++k) {
        for (size_t i = 0; i < size() && orders[k] == 2; ++i) {
            if (unknown[i]) known[i] = sums[i * n + k];
            else sums[i] = *known[i];
        }
        results.push_back(finish(sums.data() + (size() ? k : 0), size(), n, orders[k], true));
    }
    return results;
}

Positions Table::scale(Factors first, Factors second, const Positions& left_out) {
    Mask chosen = all_but(left_out);
    for (size_t i = 0; i < size(); ++i) chosen[i] &= first[i] != 1 || second[i] != 1;
    return write(chosen, false, Direction::backward, [&](size_t i, char* data, int64_t reals) {
        kernels_for(tensors[i].type.real).scale(data, reals, first[i], second[i]);
        return true;
    });
}

Positions Table::clamp(double low, double high, const Positions& left_out, bool measure) {
    double lows[4], highs[4];
    for (int real = 0; real < 4; ++real) {
        lows[real] = kernels_for(Real(real)).nearest(low);
        highs[real] = kernels_for(Real(real)).nearest(high);
    }
    // With `measure` this follows a pass that went forward. Alone, it follows the backward pass,
    // which wrote the first tensors last.
    const Direction direction = measure ? Direction::backward : Direction::forward;
    return write(all_but(left_out), measure, direction, [&](size_t i, char* data, int64_t reals) {
        const Real real = tensors[i].type.real;
        return kernels_for(real).clamp(data, reals, lows[int(real)], highs[int(real)]);
    });
}

Positions Table::zero_nonfinite(const Positions& left_out) {
    return write(all_but(left_out), true, Direction::backward,
                 [&](size_t i, char* data, int64_t reals) {
                     return kernels_for(tensors[i].type.real).zero_nonfinite(data, reals);
                 });
}

}  // namespace gradclip
