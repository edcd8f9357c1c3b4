typedef long long wide;
typedef unsigned long long bits64;

static inline wide lesser(wide a, wide b) { return a < b ? a : b; }
static inline wide greater(wide a, wide b) { return a > b ? a : b; }
static inline wide clamp(wide value, wide low, wide high) { return lesser(greater(value, low), high); }
static inline wide most_of(int bits) { return (wide)((1ULL << (bits - 1)) - 1); }
static inline wide saturate(wide value, int bits) { return clamp(value, -most_of(bits) - 1, most_of(bits)); }

/* C leaves the shifts of negative numbers to the compiler, so these two do not rely on them. */
static inline wide right(wide value, int shift) { return value < 0 ? ~(~value >> shift) : value >> shift; }
static inline wide left(wide value, int shift) { return value * (1LL << shift); }

static inline wide wrap(wide value, int bits)
{
    wide low = (wide)((bits64)value & (bits64)most_of(bits));
    return (bits64)value >> (bits - 1) & 1 ? low - most_of(bits) - 1 : low;
}

static inline wide saturating_left(wide value, int shift, int bits)
{
    shift = (int)lesser(shift, bits);
    return saturate(left(saturate(value, bits - shift + 2), shift), bits);
}

static inline int length_of(wide value)
{
    int length = 0;
    for (; value > 0; value >>= 1) length++;
    return length;
}

/* (value * multiplier + addend) >> shift. The product has up to 86 bits, and is kept as high * 2**24 + low.
   A result beyond 2**61 in size only keeps its sign and stays that large. */
static inline wide shifted_product(wide value, wide multiplier, wide addend, int shift)
{
    wide high = right(value, 24) * multiplier;
    wide low = (wide)((bits64)value & 0xffffff) * multiplier + addend;
    if (shift >= 24) return right(high + right(low, 24), shift - 24);
    return left(saturate(high, 39 + shift), 24 - shift) + right(low, shift);
}

static inline wide scale_in_floats(wide value, wide multiplier, int shift, int rounding)
{
    const double limit = 4611686018427387904.0;
    double real = (double)multiplier, rest;
    volatile double product;
    wide whole;
    for (; shift > 0; shift--) real /= 2;
    for (; shift < 0; shift++) real *= 2;
    if (rounding == NPU_F32_EVEN) {
        volatile float a = (float)value, b = (float)real, single = a * b;
        product = single;
    } else {
        product = (double)value * real;
    }
    if (product >= limit || product <= -limit) return (wide)(product < 0 ? -limit : limit);
    whole = (wide)product;
    rest = product < 0 ? (double)whole - product : product - (double)whole;
    if (rest > 0.5 || (rest == 0.5 && (rounding == NPU_F64_AWAY || whole % 2))) whole += product < 0 ? -1 : 1;
    return whole;
}

/* value * multiplier / 2**shift, rounded. The multiplier is not negative. */
static inline wide scale(wide value, wide multiplier, int shift, int rounding)
{
    wide half, nudge, result;
    if (rounding >= NPU_F32_EVEN) return scale_in_floats(value, multiplier, shift, rounding);
    half = shift ? 1LL << (shift - 1) : 0;
    nudge = shift > 31 ? 1LL << 30 : 0;
    switch (rounding) {
    case NPU_TRUNCATE: return shifted_product(value, multiplier, 0, shift);
    case NPU_HALF_AWAY: return shifted_product(value, multiplier, half - (value < 0 && shift), shift);
    case NPU_DOUBLE: return shifted_product(value, multiplier, value < 0 ? half - nudge : half + nudge, shift);
    case NPU_DOUBLE_UP: return shifted_product(value, multiplier, half + nudge, shift);
    }
    result = shifted_product(value, multiplier, half, shift);
    if (rounding == NPU_HALF_EVEN && result % 2 && shift) return shifted_product(value, multiplier, half - 1, shift);
    return result;
}

static inline wide signed_scale(wide value, wide multiplier, int shift, int rounding)
{
    return multiplier < 0 ? scale(-value, -multiplier, shift, rounding) : scale(value, multiplier, shift, rounding);
}

/* A rescale on a multiplier of `bits` bits. `rule` is the datapath's rounding, and `own` the layer's. */
static inline wide rescale(wide value, wide multiplier, int shift, int own, int rule, int bits)
{
    if (bits < 32 || (own >= NPU_F32_EVEN && rule < NPU_F32_EVEN)) {
        int dropped = (int)greater(greater(length_of(multiplier) - (bits - 1), shift - 63), 0), carry;
        multiplier = ((multiplier << 1 >> lesser(dropped, 63)) + 1) >> 1;
        carry = (int)(multiplier >> (bits - 1));
        multiplier >>= carry;
        shift -= dropped + carry;
    }
    if (shift < 0 && rule < NPU_F32_EVEN) return scale(value, multiplier << -shift, 0, rule);
    return scale(value, multiplier, shift, rule);
}

/* Interpolates in every `stride`-th of 513 entries. The result has 7 fraction bits. */
static inline wide interpolate(wide value, const int *entries, int stride)
{
    int step_bits = 6 + length_of(stride);
    wide position = value + 32768, index = (position >> step_bits) * stride;
    wide base = entries[index], slope = entries[index + stride] - base;
    return right(left(base, step_bits) + slope * (position % (1 << step_bits)), step_bits - 7);
}

typedef struct {
    wide value;
    int below, above;
} reading;

static inline wide along(wide distance, wide slope, int shift, int rounding, int bits)
{
    bits = (int)greater(bits, 32);
    distance = saturate(signed_scale(distance, slope, (int)greater(shift, 0), rounding), bits);
    return saturating_left(distance, (int)greater(-shift, 0), bits);
}

/* One table of a stage. It continues as a straight line beyond each end. */
static inline reading look_up(
    wide value, const int *entries, int count, const wide *registers, int rounds_whole, int rounding, int bits)
{
    wide distance = value - registers[NPU_START], past = greater(distance, 1), index, base, increment;
    int shift = (int)registers[NPU_INDEX_SHIFT], first = (int)registers[NPU_FIRST_EXPONENT], fraction_bits;
    reading found;
    if (registers[NPU_LOGARITHMIC]) {
        fraction_bits = length_of(past) - 1;
        index = fraction_bits - first;
    } else {
        fraction_bits = (int)greater(shift, 0);
        index = shift < 0 ? saturating_left(past, -shift, 48) : past >> shift;
    }
    found.below = distance <= 0 || index < 0;
    found.above = !found.below && index >= count - 1;
    if (found.below) {
        if (registers[NPU_LOGARITHMIC] && first >= 0) distance -= 1LL << first;
        found.value = entries[0]
            + along(distance, registers[NPU_BELOW_SCALE], (int)registers[NPU_BELOW_SHIFT], rounding, bits);
    } else if (found.above) {
        distance = value - registers[NPU_END];
        found.value = entries[count - 1]
            + along(distance, registers[NPU_ABOVE_SCALE], (int)registers[NPU_ABOVE_SHIFT], rounding, bits);
    } else {
        base = entries[index];
        increment = (entries[index + 1] - base) * (distance % (1LL << fraction_bits));
        found.value = rounds_whole ? scale(left(base, fraction_bits) + increment, 1, fraction_bits, rounding)
                                   : base + scale(increment, 1, fraction_bits, rounding);
    }
    return found;
}

/* A table that alone covers the value answers. Otherwise the registers say which does. */
static inline wide either(reading first, reading second, int below_both, int above_both, int otherwise)
{
    int by_first = !first.below && !first.above, by_second = !second.below && !second.above;
    if (by_first == by_second)
        by_second = first.below && second.below ? below_both : first.above && second.above ? above_both : otherwise;
    return by_second ? second.value : first.value;
}
