"""Attention, by an online softmax: the scores of one block of keys exist at a time.

A *row* is one query of one head. The heads that share keys and values are a *group*, and a task
takes their rows together, so that it reads each key once. Where rows are too few to occupy the
threads, the keys are split too. Each split then leaves a *partial* result, which a second kernel
merges. How keys are split depends on the sizes alone, and so results do not depend on the threads.

    tasks       The two kernels, and the choice between the next two files, made at run time
    decoding    Few rows, which are bound by memory: a vector holds part of one key or value
    flash       Many rows, which are bound by arithmetic: a vector holds one element of many rows
    softmax     The running peak and total of a row
    operands    Addresses, ranges of keys, and the loading of rows
    templates   Shares one kernel among a model's layers
"""
