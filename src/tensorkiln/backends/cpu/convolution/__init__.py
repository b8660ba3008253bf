"""The convolutions that would leave most of a GEMM's tile idle.

    rewrites    Chooses among a GEMM and the two forms below, before a graph is scheduled

    depthwise   Channels last, with one channel or a few in each group. A lane is a channel
    strips      Its microkernel
    bands       It and the layers around it in one kernel, which keeps their maps in the cache

    planar      Channels first, for few filters or channels. A lane is a position in a row
    tiles       Its microkernel
    columns     Its form for depthwise filters, whose rows share their loads

    sums        What the microkernels share

The microkernels take all sizes as arguments, so a layer adds little code but its epilogue.
"""
