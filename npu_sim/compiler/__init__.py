"""Compiles a Graph into a Program for a Target.

`toolchain` chooses the compiler. Ours builds tasks from the fused graph (`task_builder`), lists their tilings
(`tiling`), searches for the fastest plan that fits the SRAM (`scheduling`), emits its commands (`codegen`)
and gives them addresses (`allocation`). `vela` drives Arm's compiler.
"""
