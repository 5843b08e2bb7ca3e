// The C interface. This file is built once for each instruction set, into a library of its own, so that no wide
// instruction can reach code that a narrower processor runs.
#include <new>

#include "activations.h"
#include "attention_backward.h"
#include "attention_forward.h"
#include "casts.h"
#include "convolution.h"
#include "delta_rule.h"
#include "grouped.h"
#include "norms.h"
#include "one_token.h"
#include "rotation.h"
#include "softmax.h"
#include "updates.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Every operation is `int name(const Arguments*, threads)`, and returns 1 if memory ran out.
#define OPERATION(name, Arguments, function)                     \
    EXPORT int name(const Arguments* arguments, Index threads) { \
        try {                                                    \
            function(*arguments, threads);                       \
            return 0;                                            \
        } catch (const std::bad_alloc&) {                        \
            return 1;                                            \
        }                                                        \
    }

OPERATION(seqpar_attention_forward, Attention, attend_forward)
OPERATION(seqpar_attention_backward, Attention, attend_backward)
OPERATION(seqpar_attend_one_token, OneToken, attend_one_token)
OPERATION(seqpar_delta_rule_forward, DeltaRule, for_each_head<DeltaForward>)
OPERATION(seqpar_delta_rule_backward, DeltaRule, for_each_head<DeltaBackward>)
OPERATION(seqpar_convolve, Convolution, convolve)
OPERATION(seqpar_activate, Activation, activate)
OPERATION(seqpar_norm_forward, Norm, norm_forward)
OPERATION(seqpar_norm_backward, Norm, norm_backward)
OPERATION(seqpar_cast, Cast, cast)
OPERATION(seqpar_product, Product, product)
OPERATION(seqpar_grouped_product, Grouped, grouped_product)
OPERATION(seqpar_rotate, Rotation, rotate)
OPERATION(seqpar_row_logsumexp, Softmax, row_logsumexp)
OPERATION(seqpar_softmax_grad, Softmax, softmax_grad)
OPERATION(seqpar_adamw, AdamW, adamw)
OPERATION(seqpar_follow, Follow, follow)

// Raise this and INTERFACE_VERSION in library.py with every new operation or change to the arguments.
EXPORT int seqpar_interface_version() { return 5; }

// How many of generic, avx2, avx512 and avx512bf16 this processor and its operating system can run. The last counts
// only on AMD processors: it has been measured on no other, and Intel's are reported to run its products slowly.
EXPORT int seqpar_processor_level() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq")) return 2;
#if !defined(__clang__) && __GNUC__ >= 10 || __clang_major__ >= 9
        if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16")) return 4;
#endif
        return 3;
    }
#endif
    return 1;
}
