"""Compiles a Graph into a Program for a Target.

`toolchain` chooses the compiler. Ours builds tasks from the fused graph (`task_builder`), lists their tilings
(`tiling`), searches for the fastest plan that fits the SRAM (`scheduling`), emits its commands (`codegen`)
and gives them addresses (`allocation`). `vela` drives Arm's compiler.

Before that, `placement` gives each fused operation an engine or the host, `jobs` joins those that stream,
and `hierarchy` finds where tensors may lie. A transfer through an L2 is store-and-forward. Reshapes and
slices become views, and gathers indexed DMAs. Twins, tasks that differ only in values and buffers, share
their candidates.

More SRAM is never slower, because nothing that prunes the search looks at the SRAM's size:

- The search graph is the same at every size; the size only filters it. The three largest live tensors, from
  512 bytes up, are resident or spilled in any combination, and the others are spilled longest-lived first.
  Small tensors are not spilled beside a much larger one that stays.
- Shapes alone thin out the tilings of feature maps that an engine could also use in place. A stage with
  such a map spilled takes no part in prefetching the next layer's weights.
- If fragmentation keeps a plan from fitting, the plans for smaller budgets are tried in turn, skipping
  none.
- The bodies of branches and loops are tried with each power of two of SRAM that could be quickest.

Each memory has its own budget. A tensor is not tried beyond the first memory that has room for everything
in use; that this loses nothing is tested, not proved. Kept weights are tried in steps of sqrt(2) of their
total. An array that `waits_for_input` runs a layer as one operation if its input and one group of kernels
fit the banks, and otherwise takes the fastest cut of `tiling.bands`.

Weights are compressed with run-length deflate, in place of an NPU's own entropy coder, so the executor
decodes the very bytes that the timing model counts.
"""
