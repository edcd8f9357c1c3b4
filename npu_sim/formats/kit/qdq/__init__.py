"""Q/DQ folding: dequantise, float operator, quantise becomes integer arithmetic.

1. `propagate_targets` finds, for each float tensor, the quantise operator that all its readers lead to.
2. A dequantise is lowered as it stands, and `QuantizedViews` remembers the integers behind its result.
3. A float operator is lowered with a `QdqContext` that holds its target. The functions of `operators` and
   `linear` compute on the integers where they can, and return a dequantised view of the result.
4. The quantise operator finds that its input is such a view, and adds nothing.

The float conversions that nothing then reads are removed as dead code, by `passes.simplify`.
"""
