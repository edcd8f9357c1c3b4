"""Maps a model's scales, zero points and biases onto a datapath's stages.

`regions` cuts the graph at its int8 and int16 tensors, and reads each piece as a function of real numbers.
`lowering` restates that function in the engines' operators, with the registers that `fitting` and `lookups`
choose. `mapper` fuses residuals into convolutions, and leaves to the host what no stage can compute.
"""
