"""Maps a model's scales, zero points and biases onto a datapath's stages.

`regions` cuts the graph at its int8 and int16 tensors, and reads each piece as a function of real numbers.
`lowering` restates that function in the engines' operators, with the registers that `fitting`, `lookups`
and `reciprocals` choose. `mapper` fuses residuals into convolutions, and leaves the rest to the host.
"""
