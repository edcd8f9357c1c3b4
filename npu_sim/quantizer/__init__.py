"""Post-training quantisation of a float graph to int8, with int16 activations wherever they are needed.

`quantize` runs the stages in order: `preparation`, `chains`, `calibration`, `planning` with `masks`, and then
`assembly`, whose `lowerings`, `products` and `lookup_tables` build the integer graph through `emitter`.
`auto` repeats the last two with the widths that `mixed_precision` chooses from `sensitivity`, and with the
remedies of `equalization` and `error_feedback`. `error_report` measures the result, and `floor` judges it.
"""
