/* CUDA's driver and runtime as a thin layer over AMD's real HIP, so that a stock CUDA build of torch runs on that.
 *
 * It keeps no state of memory, streams or graphs. The two interfaces number their errors alike.
 * It differs from plain forwarding in four ways. It answers for contexts, NVIDIA's attributes and NVML itself.
 * It clears HIP's last error after a failed virtual memory call, because CUDA's driver would have set none.
 * It drops the flag for node priorities when a graph is instantiated. It launches its own sleep and fill kernels. */
#pragma once
#include "../../stand_in/common.h"
#include <cuda.h>
#include <cuda_runtime_api.h>

/* HIP's headers and CUDA's define the same types, so HIP is called without prototypes. */
#define HIP(name) ({ extern int hip##name(); hip##name; })

/* For a call that takes the same arguments in both: at most six, none wider than a register. */
#define WORDS uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f
#define FORWARD(symbol, name, then) \
  int forward_##symbol(WORDS) __asm__(#symbol); \
  int forward_##symbol(WORDS) { return then(HIP(name)(a, b, c, d, e, f)); }
#define RUNTIME(name) FORWARD(cuda##name, name, )
