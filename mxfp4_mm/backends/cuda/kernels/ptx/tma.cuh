// Loads by TMA, the Tensor Memory Accelerator. `target` and `barrier` are in shared memory.
#pragma once
#include "numbers.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A policy for L2. Weights that are read once should make room for each other, and not push out
// data that would have to be written back first.
DEVICE u64 l2_evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copy the box at (x, y) of a tensor, with zeros past its edges, and count its bytes on the
// barrier. ONCE says that no other block is likely to want them.
template <bool ONCE = false>
DEVICE void tma_load_2d(u32 target, const TensorMap& map, u32 x, u32 y, u32 barrier) {
  if (ONCE) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::
            "r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(barrier), "l"(l2_evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
            "r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(barrier)
        : "memory");
  }
}

// The same, to the same place in each of the cluster's BLOCKS blocks.
template <u32 BLOCKS>
DEVICE void tma_load_2d_multicast(u32 target, const TensorMap& map, u32 x, u32 y, u32 barrier) {
  if (BLOCKS == 1) return tma_load_2d(target, map, x, y, barrier);
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::
          "r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

// Like `tma_load_2d`, in a tensor of three dimensions.
template <bool ONCE = false>
DEVICE void tma_load_3d(u32 target, const TensorMap& map, u32 x, u32 y, u32 z, u32 barrier) {
  if (ONCE) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::
            "r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(l2_evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
        : "memory");
  }
}

// Copy `bytes` that lie together. Both addresses and the size are multiples of 16.
DEVICE void tma_load_1d(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}
