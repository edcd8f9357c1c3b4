"""Post-training quantisation of a float graph to int8, with int16 activations wherever they are needed.

`quantize` runs the stages in order: `preparation`, `chains`, `calibration`, `planning` with `masks`, and then
`assembly`, whose `lowerings`, `products` and `lookup_tables` build the integer graph through `emitter`.
`auto` repeats the last two with the widths that `mixed_precision` chooses from `sensitivity`, and with the
remedies of `equalization` and `error_feedback`. `error_report` measures the result, and `floor` judges it.

What becomes of each float layer:

- A convolution, or a product with a constant matrix, becomes the operator and a RESCALE. A batch
  normalisation, gain or offset after it is folded in. The bias cancels the weights' mean error.
- A ReLU, a clamp or a product with a positive number becomes nothing, or a CLAMP.
- Any elementwise chain on one tensor becomes one TABLE, and at int16 a RESCALE. If the chain rounds, the
  int8 TABLE holds the exact levels, and at int16 the RESCALE rounds.
- A reciprocal, root, logarithm or power of non-negative int16 or int32 becomes a TABLE with 16 entries an
  octave.
- A sum, difference, maximum or comparison rescales both operands to int32, and its result back.
- A quotient of two tensors becomes a product with the reciprocal.
- Pooling, resizing and movement keep their operator. A global pool is a sum and a RESCALE.
"""
