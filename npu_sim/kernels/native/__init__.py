"""The kernels' source, in Numba. It is imported only to compile them; see `npu_sim.kernels.library`.

Each kernel module has `build(isa)`, which gives a function of (call's address, first sample, samples).
It returns nonzero to give up, when the data breaks a rule that only the plain operators report.
"""
