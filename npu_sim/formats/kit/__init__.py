"""What every front end builds on: `Expr`, the recipes written in it, the lowering registry and Q/DQ folding.

A recipe is a function from `Expr`s to an `Expr` that spells a layer out in the graph's operators.

A reader keeps its lowerings in a `Registry` named `LOWERINGS`, and calls each inside `builder.layer(...)`
and `Refusals.collecting(...)`. It gives each result an `Origin` so that `check` can find it, and ends with
`passes.simplify` if the file is channels-first. A `QdqContext` folds quantise and dequantise pairs;
tests/formats/kit/test_qdq.py is a small example.
"""
