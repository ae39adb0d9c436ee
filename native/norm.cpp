#include "norm.h"

#include <cfloat>
#include <cmath>

#include "kernel_sets.h"

namespace gradclip {
namespace {

bool tuned(double p) { return p == 2 || p == 1; }

// (a / b)^p for a <= b. Below order 1 the quotient could underflow where its power does not.
template <class Number>
Number power_of_ratio(Number a, Number b, Number p) {
    return p < 1 ? std::pow(a, p) / std::pow(b, p) : std::pow(a / b, p);
}

Partial sum_of(Real real, const char* data, size_t count, double p) {
    const Kernels& kernels = kernels_for(real);
    auto kernel = p == 2 ? kernels.sum_squares : kernels.sum_magnitudes;
    return sum_in_range(real, [&](double prescale) { return kernel(data, count, prescale); });
}

Partial from_largest(double largest) {
    if (largest == 0 || !std::isfinite(largest)) return {largest};
    return {1, 0, largest, 0};
}

// Replaces numbers by their magnitudes, in multiples of 2 to the power that it returns.
int to_magnitudes(double* x, int64_t count, Type type) {
    if (!type.complex) {
        for (int64_t i = 0; i < count; ++i) x[i] = std::fabs(x[i]);
        return 0;
    }
    if (type.real != Real::f64) {
        for (int64_t i = 0; i < count; ++i)
            x[i] = std::sqrt(x[2 * i] * x[2 * i] + x[2 * i + 1] * x[2 * i + 1]);
        return 0;
    }
    double largest = kernels_for(Real::f64).largest(reinterpret_cast<char*>(x), 2 * count);
    // A magnitude must neither overflow nor be rounded among the subnormals.
    const int shift = largest > DBL_MAX / 2 ? 1 : largest < 1 ? -64 : 0;
    const double factor = std::ldexp(1.0, -shift);
    for (int64_t i = 0; i < count; ++i) x[i] = std::hypot(x[2 * i] * factor, x[2 * i + 1] * factor);
    if (std::isnan(largest)) x[0] = largest;  // hypot(inf, NaN) is inf
    return shift;
}

Partial from_magnitudes(const double* x, int64_t count, double p) {
    const char* data = reinterpret_cast<const char*>(x);
    if (p == 1) return sum_of(Real::f64, data, count, p);
    Partial sum = from_largest(kernels_for(Real::f64).largest(data, count));
    if (std::isinf(p) || sum.high != 1) return sum;
    sum.high = 0;
    for (int64_t i = 0; i < count; ++i) sum.add_exactly(power_of_ratio(x[i], sum.scale, p), 0);
    return sum;
}

Partial measure_widened(Type type, const char* data, int64_t count, double p) {
    constexpr int64_t kRun = 1024;
    double x[2 * kRun];
    Partial sum;
    for (int64_t at = 0; at < count; at += kRun) {
        int64_t length = std::min(kRun, count - at);
        kernels_for(type.real).widen(data + at * type.size(), length * type.parts(), x);
        int shift = to_magnitudes(x, length, type);
        Partial run = from_magnitudes(x, length, p);
        run.shift += shift;
        sum.add(run, p);
    }
    return sum;
}

Wide root(long double sum, double p, double scale, int shift) {
    int exponent;
    long double mantissa = std::frexp(scale, &exponent), bits = std::log2(sum) / p;
    if (bits < 1000) return {double(mantissa * std::pow(sum, 1.0L / p)), shift + exponent};
    bits = std::min(bits, 10000.0L);  // p is near 0, and this is far past any range
    return {double(mantissa * std::exp2(bits - int(bits))), shift + exponent + int(bits)};
}

}  // namespace

int Wide::excess() const {
    if (shift <= 0 || value == 0 || !std::isfinite(value)) return 0;
    int exponent = std::ilogb(value) + shift;
    return exponent < DBL_MAX_EXP ? 0 : std::min(exponent - 1022, 1023);
}

double Wide::over(int excess) const {
    if (shift == excess || !std::isfinite(value)) return value;
    return std::min(std::ldexp(value, shift - excess), DBL_MAX);
}

void Partial::add_any(const Partial& other, double p) {
    if (other.high == 0) return;
    if (!finite() || !other.finite()) return void(*this = {high + other.high});
    if (tuned(p) && shift == other.shift) return add_exactly(other.high, other.low);

    Partial small = other;
    if (std::ldexp(small.scale, small.shift - shift) > scale) std::swap(*this, small);
    if (tuned(p)) {
        int down = int(p) * (small.shift - shift);
        add_exactly(std::ldexp(small.high, down), std::ldexp(small.low, down));
    } else if (!std::isinf(p)) {
        long double lesser = std::ldexp(small.scale, small.shift - shift);
        long double term =
            power_of_ratio<long double>(lesser, scale, p) * (0.0L + small.high + small.low);
        add_exactly(double(term), double(term - double(term)));
    }
}

Wide Partial::norm(double p) const {
    if (high == 0 || !finite()) return {std::fabs(high), 0};
    if (p == 1) return {high + low, shift};
    if (p == 2) {
        double guess = std::sqrt(high);  // one step of Newton's brings in `low`
        return {low == 0 ? guess : guess + (std::fma(-guess, guess, high) + low) / (2 * guess),
                shift};
    }
    if (std::isinf(p)) return {scale, shift};
    return root(0.0L + high + low, p, scale, shift);
}

Partial measure_block(Type type, const char* data, int64_t count, double p) {
    if (p == 2 || (p == 1 && !type.complex))
        return sum_of(type.real, data, count * type.parts(), p);
    if (std::isinf(p) && !type.complex)
        return from_largest(kernels_for(type.real).largest(data, count));
    return measure_widened(type, data, count, p);
}

}  // namespace gradclip
