// Programmatic dependent launch, and how the threads of a launch meet: warps, blocks and clusters.
#pragma once
#include "numbers.cuh"

// ---- Programmatic dependent launch ----
//
// A kernel may start while the one before it in the stream is still running. Until it has called
// `griddepcontrol_wait`, it must neither read nor write global memory. Before sm_90 kernels do not
// overlap, and these two do nothing.

DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Let the next kernel start.
DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Bring a line into L2. That reads nothing, so it is safe even while the line is being written.
DEVICE void prefetch_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// This many lines of each weight row are prefetched before the wait. On an H100, more get in the
// previous kernel's way.
constexpr u32 PREFETCH_LINES = 2;

// ---- Warps, blocks and clusters ----

// This is true in one lane of the warp.
DEVICE bool elect_one_sync() {
  u32 elected = threadIdx.x % 32 == 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
#endif
  return elected;
}

// Like `__syncthreads`, for whole warps with COUNT threads in all.
template <u32 COUNT>
DEVICE void named_barrier_sync() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// The two halves of a barrier for all threads of the cluster that have not exited. It does not
// order their writes, which would take half a microsecond.
DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
