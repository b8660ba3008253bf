"""Optimisations of loops.

state       Takes out of a loop's state what never changes, and what nothing needs
variance    Finds how each value of a body depends on the round
batching    Computes a value for a block of rounds at once
panels      Lays out weights that are not constant for one-row products
hoisting    Moves invariant code and batched products out of the body
"""
