"""The timing model. It reads a Program's commands, and never the values that they compute.

`pipeline` costs one command, from the models of the MAC array and the bus. `streaming` and `buffered_array`
cost the jobs of engines that read each operand once, and `cost_cache` chooses among the three. `queues`
overlaps the commands, `accounting` adds up their cycles by layer and cause, and `estimate` is the result.

An operation's first slices may overlap the one before, as far as its block dependency allows. A memory
serves commands in the program's order.

The compiler relies on these properties, which are tested on every target:

1. Cycles add up across a point where all queues are empty.
2. They depend neither on the SRAM's size, nor on addresses beyond their alignment to 16 bytes.
3. A faster memory never adds cycles.
4. No program beats an engine's peak, or a memory's rate.
"""
