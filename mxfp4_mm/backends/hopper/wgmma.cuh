// wgmma, with its 64-row operand in registers and the other in shared memory.
#pragma once
#include "format.cuh"

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keep the compiler from moving work on a register across the wgmma calls around this point.
DEVICE void pin(u32& value) {
  asm volatile("" : "+r"(value));
}
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }

// A panel holds 64 values of each row, with a row's 16-byte words swizzled (word ^ row % 8).
// Its descriptor says so, and that groups of 8 rows are 1024 bytes apart.
DEVICE u64 panel_descriptor(u32 address_in_words) {
  u64 descriptor;
  asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(descriptor) : "r"(address_in_words));
  return descriptor;
}

#define ACC4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC8(i) ACC4(i), ACC4(i + 4)
#define ACC16(i) ACC8(i), ACC8(i + 8)
#define ACC32(i) ACC16(i), ACC16(i + 16)
#define ACC64(i) ACC32(i), ACC32(i + 32)
#define ACC128(i) ACC64(i), ACC64(i + 64)
#define LIST4 "%0,%1,%2,%3"
#define LIST8 LIST4 ",%4,%5,%6,%7"
#define LIST16 LIST8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LIST32 LIST16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST64                                                       \
  LIST32                                                             \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LIST96                                                       \
  LIST64                                                             \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LIST128                                                                  \
  LIST96                                                                         \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// d[64, ROWS] += w[64, 16] (registers) times panel[ROWS, 16] (shared memory), transposed.
#define WGMMA(ROWS, COUNT, INPUTS)                                                           \
  DEVICE void wgmma(float (&d)[COUNT], u32 w0, u32 w1, u32 w2, u32 w3, u64 panel) {          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #ROWS "k16.f32.bf16.bf16 {" LIST##COUNT \
                 "}, " INPUTS ", 1, 1, 1, 0;"                                                \
                 : ACC##COUNT(0)                                                             \
                 : "r"(w0), "r"(w1), "r"(w2), "r"(w3), "l"(panel));                          \
  }
WGMMA(16, 8, "{%8,%9,%10,%11}, %12")
WGMMA(32, 16, "{%16,%17,%18,%19}, %20")
WGMMA(64, 32, "{%32,%33,%34,%35}, %36")
WGMMA(128, 64, "{%64,%65,%66,%67}, %68")
WGMMA(256, 128, "{%128,%129,%130,%131}, %132")
