"""Native kernels that compute fused operations quickly on this CPU. They know nothing of programs.

The cache keys them by source, instruction set, platform and LLVM version. Until they are compiled, the
reference operators do the work: an `Emulator` waits for the compiler once it has been given about a second
of such work, or at its third sizeable job.

The instruction set `vnni` uses AVX-512's `vpdpbusd`, and `avx-vnni` the same in 256 bits. `avx2` needs FMA,
and uses `vpmaddwd` on widened bytes, since `vpmaddubsw` would saturate. `portable` is LLVM's generic
128-bit vectors.

An elementwise chain on one or two 8-bit tensors becomes a table, or a formula checked against all of it. A
run with an observer uses the reference operators throughout, because the kernels store no intermediate
values.
"""
