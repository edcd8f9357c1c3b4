"""Post-training quantisation of a float graph to int8, or to int16 activations with int8 weights.

`quantize` runs the stages in order: `preparation`, `chains`, `calibration`, `planning`, and then `lowerings`
and `lookup_tables`, which build the integer graph through `emitter`. `error_report` measures the result.
"""
