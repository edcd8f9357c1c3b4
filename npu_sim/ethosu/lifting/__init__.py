"""Lifts a decoded command stream back to a graph of whole layers, which the tuned kernels can run.

`dataflow` follows every byte through the memories, `joining` merges stripes and depth slices, and
`lowering` restates the hardware's arithmetic in the graph's operators. None of them sees the source model.
"""
