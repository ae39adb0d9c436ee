// Norms of any order, built up in parts with no overflow, underflow or loss of digits.
#pragma once

#include <cmath>

#include "layout.h"

namespace gradclip {

// value * 2^shift
struct Wide {
    double value;
    int shift;

    int excess() const;             // the power of two to divide by, to fit a double: most often 0
    double over(int excess) const;  // that quotient, which is finite if `value` is
};

// Part of a p-norm, which is scale * 2^shift * (high + low)^(1/p). For p = 1 and 2 the scale is 1,
// so that joining parts is exact. For other p it is the largest magnitude.
struct Partial {
    double high = 0, low = 0, scale = 1;
    int shift = 0;

    bool finite() const { return high - high == 0; }
    Wide norm(double p) const;

    // The usual cases are inline, as they are met several times for each tensor.
    void add(const Partial& other, double p) {
        if (high == 0) *this = other;
        else if (p == 2 && shift == other.shift && finite() && other.finite())
            add_exactly(other.high, other.low);
        else add_any(other, p);
    }

    void add_exactly(double more, double more_low) {
        const double total = high + more, part = total - high;
        low += (high - (total - part)) + (more - part) + more_low;
        high = total;
    }

    void add_any(const Partial& other, double p);
};

// Calls summing(prescale), and again with another prescale if a sum of float64 has left its range.
template <class Summing>
Partial sum_in_range(Real real, Summing summing) {
    constexpr int kRescue = 600;  // brings every float64 to where its square can be summed
    Sum sum = summing(1.0);
    int shift = 0;
    if (real == Real::f64 && !(sum.high > 0x1p-800 && sum.high < 0x1p900)) {
        shift = sum.high < 1 ? -kRescue : kRescue;
        sum = summing(std::ldexp(1.0, -shift));
    }
    return {sum.high, sum.low, 1, shift};
}

Partial measure_block(Type type, const char* data, int64_t count, double p);

}  // namespace gradclip
