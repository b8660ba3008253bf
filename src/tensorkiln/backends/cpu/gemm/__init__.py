"""Matrix products and convolutions, as one blocked GEMM in the manner of BLIS and MLAS.

A `Contraction` kernel is `C[M, N] = epilogue(A[M, K] @ B[K, N])`, where A is its `left` operand
and B its `right` one. The files, from the innermost loop outwards:

    instructions   The table of vector multiply-accumulates, by operand types and target
    microkernel    An MR x NR tile of accumulators, held in registers over one block of K
    packing        B, laid out in panels of NR columns; at compile time if it is constant
    epilogue       From a tile of accumulators to C: bias, activation, requantisation, store
    macrokernel    The loops over panels, K blocks and row tiles, on one thread
    tasks          The division of a GEMM among threads
    pipeline       Two GEMMs that are fused by rows, and their division among threads

    rewrites       Graph rewrites that run first, and give the operands types that the target has
    blocks/        The same loops for block-quantised weights
    gemv           One row times a matrix that is not constant, without packing
    winograd       3x3 convolutions as a batch of small GEMMs, with the same microkernel
    transforms     Winograd's matrices
    patches        The code that applies them

Two things differ from BLIS. A is not packed: the microkernel reaches its rows through an
*indirection buffer* of pointers, as in XNNPACK. A convolution therefore needs no im2col; its K is
taps x channels, with a pointer for each row and tap. And the microkernel does not write C, but
leaves its accumulators in a small scratch tile for the epilogue.

K is counted in *steps*. One step is the KR elements that one instruction multiplies and sums in
each lane: 1 for float32, 2 for int16 and bfloat16, and 4 for bytes. A step of A is thus as wide as
an accumulator. A constant B may be stored narrower, and is then widened as it is loaded.

A new instruction is a new row in `instructions`. The other files see only MR, NR and KR.
"""
