// Barriers, copies, and loads that must stay in program order. A u32 address is in shared memory.
#pragma once
#include "numbers.cuh"

// ---- Programmatic dependent launch ----
//
// A kernel may start while the one before it in the stream is still running. Until it has
// waited, it must neither read nor write global memory.

DEVICE void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Bring a line into L2. That reads nothing, so it is safe even while the line is being written.
DEVICE void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Of each weight row, before the wait. On an H100, more lines get in the previous kernel's way.
constexpr u32 PREFETCH_LINES = 2;

// ---- Barriers ----

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_discard(u32 barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Make initialised barriers visible to copies and to the rest of the cluster.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` comes from `in_block`.
DEVICE void barrier_arrive_remote(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrive, and hold the barrier until copies have also delivered this many bytes.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Wait until the barrier's phase of this parity has completed. On a new barrier, parity 1 has.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Like `__syncthreads`, for whole warps with COUNT threads in all.
template <u32 COUNT>
DEVICE void sync_some() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// Order this thread's ordinary writes to shared memory before copies and wgmma that follow.
DEVICE void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for all writes that this thread has seen, in global memory too.
DEVICE void fence_async_everywhere() {
  asm volatile("fence.proxy.async;" ::: "memory");
}

// Read a word of global memory, and see all that its writer had written before it.
DEVICE u32 load_acquiring(const u32* source) {
  u32 v;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(source) : "memory");
  return v;
}

DEVICE bool elect_one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The two halves of a barrier for all threads of the cluster that have not exited. It does not
// order their writes, which would take half a microsecond.
DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// ---- Copies by the copy engine ----

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A policy for L2. Weights that are read once should make room for each other, and not push out
// data that would have to be written back first.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copy the box at (x, y) of a tensor, with zeros past its edges, and count its bytes on the
// barrier. ONCE says that no other block is likely to want them.
template <bool ONCE = false>
DEVICE void copy_box(u32 target, const TensorMap& map, u32 x, u32 y, u32 barrier) {
  if (ONCE) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::
            "r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(barrier), "l"(evict_first())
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
DEVICE void multicast_box(u32 target, const TensorMap& map, u32 x, u32 y, u32 barrier) {
  if (BLOCKS == 1) return copy_box(target, map, x, y, barrier);
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::
          "r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

// Like `copy_box`, in a tensor of three dimensions.
template <bool ONCE = false>
DEVICE void copy_box_3d(u32 target, const TensorMap& map, u32 x, u32 y, u32 z, u32 barrier) {
  if (ONCE) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::
            "r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(evict_first())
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
DEVICE void copy_bytes(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// ---- Copies by single threads ----

// Start copying `present` bytes, followed by zeros up to BYTES, which is 4 or 16.
template <u32 BYTES>
DEVICE void copy_async(u32 target, const void* source, u32 present = BYTES) {
  if (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(present)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
                 "r"(present)
                 : "memory");
  }
}

// Arrive when all that this thread started with `copy_async` has landed.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Shared memory ----

DEVICE u32 address_of(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

DEVICE u32 load_1(u32 address) {
  u32 v;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE u32 load_2(u32 address) {
  u32 v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE u32 load_4(u32 address) {
  u32 v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE uint4 load_16(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

DEVICE uint2 load_8(u32 address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

DEVICE void load_matrices(u32 (&words)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

DEVICE void store_4(u32 address, u32 v) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}

DEVICE void store_16(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// Where `address` lies in another block of the cluster.
DEVICE u32 in_block(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Store to another block of the cluster, and count the bytes on that block's barrier.
DEVICE void send_16(u32 address, uint4 v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::
          "r"(address),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier)
      : "memory");
}

DEVICE void send_8(u32 address, float2 v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(address),
      "f"(v.x), "f"(v.y), "r"(barrier)
      : "memory");
}
