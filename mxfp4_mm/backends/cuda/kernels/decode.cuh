// Weights, from E2M1 codes and scale bytes to the exact operands of the tensor cores.
#pragma once
#include "numbers.cuh"

// ---- To bf16, in any order ----
//
// The order of K inside a dot product is free if both operands agree. Here eight consecutive values
// become the pairs (0, 4), (1, 5), (2, 6), (3, 7), because that is how nibbles 16 bits apart fall
// out of a word.

// The bits of SIGNS from `signs`, and the others from `magnitudes`.
template <u32 SIGNS = 0x88008800>
DEVICE u32 merge_signs(u32 magnitudes, u32 signs) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xD8;" : "=r"(d) : "r"(magnitudes), "r"(signs), "n"(SIGNS));
  return d;
}

// Under this scale byte, 2^126 times the scale fits a bf16, so decoding takes one multiply.
// Code compiled with ANY_RANGE takes two and is right for every byte. The results are the same.
constexpr u32 LARGE_SCALE = 128;

// What `decode_word` multiplies by, from a scale byte in each half.
template <bool ANY_RANGE>
DEVICE u32 decode_factors(u32 bytes) {
  if (!ANY_RANGE) return bytes * 128 + 126 * 128 * BOTH;
  const u32 power = __vmaxu2(bytes * 128, 0x40 * BOTH);  // byte 0 is the subnormal 2^-127
  return fma2(power, 0, power);                          // byte 255: infinity becomes NaN
}

// With its sign at bit 15 and its other three bits at 8..6, an E2M1 code is the bf16 of its value
// times 2^-126. Two codes of each half are spread out at once, four bits apart.
template <bool ANY_RANGE>
DEVICE void decode_word(u32 word, u32 factor, u32 (&pairs)[4]) {
  const u32 spread[2] = {merge_signs(word << 2, word << 8), merge_signs(word >> 6, word)};
  UNROLL for (int p = 0; p < 4; ++p) {
    const u32 pair = spread[p / 2] << (p % 2 ? 0 : 4) & 0x81C0 * BOTH;
    pairs[p] = mul2(ANY_RANGE ? mul2(pair, power_of_two(126)) : pair, factor);
  }
}

// The same for fp16, where a code's three bits at 11..9 are its value times 2^-14. It gives a
// sixteenth of each weight, and is exact for the scale bytes from BASE to SPAN above it.
struct Fp16Decoder {
  static constexpr u32 BASE = 108, SPAN = 24, ZERO = BASE - 6;  // which gives zeros
  static constexpr float GAIN = 16;

  static DEVICE void decode(u32 word, u32 scale, u32 (&pairs)[4]) {
    const u32 spread[2] = {merge_signs<0x80808080>(word << 1, word << 4),
                           merge_signs<0x80808080>(word >> 3, word)};
    UNROLL for (int p = 0; p < 4; ++p) {
      const u32 pair = spread[p % 2] << (p / 2 ? 0 : 8) & 0x8E00 * BOTH;
      pairs[p] = mul2<true>(pair, (scale - ZERO) * 1024 * BOTH);
    }
  }
};

// Pair `p` of the eight consecutive activations in `x[0..3]`, in the order of `decode_word`.
DEVICE u32 pair_of(const u32* x, int p) {
  return __byte_perm(x[p / 2], x[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
}

// ---- To bf16 or fp16, in the order of K ----
//
// This costs more, but lets wgmma read activations exactly as they lie in global memory. A table
// turns each code into the bf16 of 0.75 + value / 32, and one fused multiply-add removes the 0.75
// and applies the scale. The factor 1 / 32 stays, since it keeps all 256 scale bytes within bf16.

constexpr float ORDERED_GAIN = 32;

// The same gain for `decode_word`, whose one multiply then serves scale bytes up to MOST. A larger
// scale leaves a rest for a second multiply.
struct SplitScale {
  static constexpr u32 MOST = 133;

  static DEVICE u32 first(u32 byte) { return (min(byte, MOST) + 254 - MOST) * 128 * BOTH; }
  static DEVICE u32 rest(u32 byte) {
    return byte == 255 ? NAN_PAIR : (max(byte, MOST) - MOST + 127) * 128 * BOTH;
  }
};

// For fp16, the same table gives 1.0625 + value / 128. The factor is the scale times 2^10, which is
// a normal fp16 for the scale bytes from BASE to SPAN above it.
struct OrderedFp16 {
  static constexpr u32 BASE = 103, SPAN = 29;
  static constexpr float GAIN = 1.f / 8;
};

// What the table's values are multiplied by, and what is then added, for two blocks.
template <bool HALF>
struct ScalePair {
  u32 bytes, factors, offsets;

  ScalePair() = default;
  // Each half of `bytes` holds a scale byte. In bf16, byte 0 is a subnormal, and byte 255 becomes
  // infinity and then NaN in the multiply-add. In fp16, the byte under BASE gives zeros.
  DEVICE explicit ScalePair(u32 bytes)
      : bytes(bytes),
        factors(HALF ? (bytes - (OrderedFp16::BASE - 1) * BOTH) * 1024
                     : __vmaxu2(bytes * 128, 0x40 * BOTH)),
        offsets(mul2<HALF>(factors, (HALF ? 0xBC40 : 0xBF40) * BOTH)) {}
};

// A code's sign makes `prmt` return zero, so one table serves the positive codes, and a reversed
// one serves the complements of the negative codes. The complement is written as a multiply-add to
// keep it off the integer pipe, which is the busiest.
template <bool HALF>
struct OrderedDecoder {
  u32 positive = in_register(0x4C484440), negative = in_register(0x30282010);
  u32 exponent = in_register(HALF ? 0x3C : 0x3F), minus_one = in_register(~0u);

  // Decode the four codes in the low half of `codes`, with scale `half` of `scales`.
  DEVICE void decode(u32 codes, const ScalePair<HALF>& scales, int half, u32* pairs) const {
    const u32 mantissas = prmt(positive, 0x70605850, codes) +
                          prmt(negative, 0x403C3834, codes * minus_one + minus_one);
    UNROLL for (int p = 0; p < 2; ++p) {
      pairs[p] = fma2<HALF>(prmt(mantissas, exponent, p ? 0x4342 : 0x4140),
                            both_halves(scales.factors, half), both_halves(scales.offsets, half));
    }
  }
};

// ---- To 8 bits ----
//
// All blocks of a weight row share one power of two, set by the row's base scale byte. A block is
// exact in e4m3 if its own scale byte is between the base and SPAN above it.

struct E4m3 {
  static constexpr u32 SPAN = 11;
  static constexpr int EXPONENT = 5;  // a decoded 1 stands for 2^EXPONENT times the base scale

  u32 minus_one, two;  // from registers, they keep work off the integer pipe

  // For a block whose scale byte is `shift` above the base, two tables like `OrderedDecoder`'s. A
  // byte with its top bit set would not give zero, so the second holds half of each negative one.
  static DEVICE uint4 tables(u32 shift) {
    return {0x14100800 + shift * 0x08080800, 0x24201C18 + shift * 0x08080808,
            0x4C4E5052 + shift * 0x04040404, 0x4044484A + shift * 0x00040404};
  }

  DEVICE void decode(u32 word, uint4 tables, u32 (&quads)[2]) const {
    UNROLL for (int q = 0; q < 2; ++q) {
      const u32 codes = word >> 16 * q;
      quads[q] = prmt(tables.x, tables.y, codes) +
                 prmt(tables.z, tables.w, codes * minus_one + minus_one) * two;
    }
  }
};
