"""From a graph of primitives to a list of fused kernels and a memory plan, for any target.

What the back ends receive:

    steps            The `Schedule`: kernels, guards, jumps and copies, in running order
    kernels          The kinds of kernel: loop nests, contractions, stencils, pipelines and others
    heads            The kinds of kernel for attention
    rounds           The kind of kernel that runs several rounds of a small loop
    formulas         A kernel's body: a scalar expression whose loads and stores have index maps
    buffers          Tensors in memory
    indexing         Loop symbols, and the index maps of views

How it is made; `scheduler` drives the steps from `interning` to `pipelines`:

    encodings        Rewrites products of narrow operands into the operators of `primitives`
    block_weights    Brings block-quantised weights into the one form that kernels read
    phases           Turns transposed convolutions into ordinary ones
    preparation      Rewrites the other products and convolutions likewise
    attention        Keeps attention whole for a kernel of its own, and splits its keys
    softmax_products Finds attention that is written out, and gives it the same kernel
    standalone       Rewrites sorting, the FFT and others into operators with kernels of their own
    pooling          Splits a large pooling window into several small ones
    short_rows       Has a product's few columns stored apart, if its rows are to be reduced
    interning        Turns strings into numbers
    in_place         Finds the updates that can overwrite their input
    donation         Has outputs take the memory of the inputs that the caller donates
    reordering       Moves nodes, so that reads come before overwrites
    demand           Finds the outputs that need each node, so that a run can skip the rest
    layout           Chooses each value's order of axes, and which values must be stored
    fusion           Finds epilogues, and decides whether each node is inlined into its readers
    recomputation    Finds the large, cheap values that are computed again rather than stored
    lowering         Gives the formula for one element of a node that is inlined
    kernel_builder   Builds the loop nest for each node that is not
    product_kernels  Builds those of the sums of products, with their epilogues
    concatenation    Has kernels write the pieces of a Concat in place
    loop_nests       Collapses and splits the loops of map kernels
    bands            Finds the chains around depthwise convolutions
    pipelines        Fuses two contractions and the row kernels between them
    long_reductions  Splits a reduction to a few elements into parts for the threads
    small_loops      Fuses the rounds of a loop that does little in each
    memory           Assigns buffers to slots, by their lifetimes

`workload` counts a kernel's operations and bytes for the profiler.
"""

from tensorkiln.schedule.scheduler import schedule
from tensorkiln.schedule.steps import Schedule

__all__ = ["Schedule", "schedule"]
