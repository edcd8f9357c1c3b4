"""Lifts a decoded command stream back to a graph of whole layers, which the tuned kernels can run.

`dataflow` follows every byte through the memories, `joining` merges stripes and depth slices, `gathering`
finds each operand, and `lowering` restates the hardware's arithmetic. None of them sees the source model.
"""
