"""The timing model. It reads a Program's commands, and never the values that they compute.

`pipeline` costs one command, from the models of the MAC array and the bus. `queues` overlaps the commands,
`accounting` adds up their cycles by layer and cause, and `estimate` is the result.
"""
