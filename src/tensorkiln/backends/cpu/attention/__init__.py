"""Attention, by an online softmax: the scores of one block of keys exist at a time.

A *row* is one query of one head. The heads that share keys and values are a *group*. A task takes a
*tile* of a group's rows, so that it fetches each key once, and a *strip* is the few rows whose sums
fit the registers. Where rows are too few to occupy the threads, the keys are split too. Each split
then leaves a *partial* result, which a second kernel merges. Strips, blocks and splits depend on
the sizes alone, and so results do not depend on the threads.

    tasks       The two kernels, and the choice between `packed` and `direct`, made at run time
    flash       A tile's loops, over blocks of keys and over strips
    packed      The two products for many rows, which are bound by arithmetic
    direct      The two products for few rows, which are bound by memory
    softmax     From scores to weights, with the running peak and total of each row
    ranges      The keys that each row needs: those that it sees, less those that a mask hides
    operands    Addresses, the loading of rows, and the storing of results
"""
