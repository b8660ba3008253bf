"""Tree ensembles. The trees are tables, so the code is the same size for any ensemble.

All three strategies combine a row's leaves in the order of the trees, and so give the same bits.

    keys       Floats as integers with the same order, which is all that is ever compared
    totals     Combining the leaves' values, and writing the result

    walk       From the root to a leaf without branching, ten walks at once. It takes any trees
    nodes      The trees as a walk reads them, and prefetching them
    circuit    All the tests of small trees, on the bytes of 64 rows at once
    sweep      All the tests of small trees for one row, on a byte for each tree
    ranks      The inputs of those two: each feature's rank among its thresholds
    lookup     Reading a small table at a vector of indices

    tasks      The division of rows among threads, and the choice of strategy
"""
