"""What every front end builds on: `Expr`, the recipes written in it, the lowering registry and Q/DQ folding.

A recipe is a function from `Expr`s to an `Expr` that spells a layer out in the graph's operators.
"""
