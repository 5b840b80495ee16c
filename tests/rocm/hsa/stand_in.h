/* A stand-in for the HSA layer, so that AMD's unmodified HIP runtime runs without a card.
 *
 * It is preloaded over the real libhsa-runtime64, which keeps the entry points not defined here and
 * answers them with "not initialized". Device memory is host memory, all work completes before the
 * call that submits it returns, and kernels do not run. */
#pragma once
#include "../../stand_in/common.h"
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

/* Agent 0 is the CPU and the cards follow. An agent's handle is its number plus one: 0 means none. */
enum { CPU = 0, GRANULE = 4096 };
#define CARD_BYTES ((size_t)4 << 30)

static inline int agent_number(hsa_agent_t agent) { return (int)agent.handle - 1; }
int pool_owner(hsa_amd_memory_pool_t pool);
size_t bytes_in_use(int agent);

/* Opens `size` bytes of an agent's memory as a file, or returns -1 when they do not fit. */
int open_memory(int agent, size_t size);

/* Ends a case of a get_info function, whose output is named `value`. */
#define ANSWER(type, ...) return (*(type *)value = (type){__VA_ARGS__}), HSA_STATUS_SUCCESS
