"""The timing model. It reads a Program's commands, and never the values that they compute.

`pipeline` costs one command, from the models of the MAC array and the bus. `streaming` and `buffered_array`
cost the jobs of engines that read each operand once, and `cost_cache` chooses among the three. `queues`
overlaps the commands, `accounting` adds up their cycles by layer and cause, and `estimate` is the result.
"""
