"""Matrix products and convolutions, as one blocked GEMM in the manner of BLIS and MLAS.

A `Contraction` kernel is `C[M, N] = epilogue(A[M, K] @ B[K, N])`, where A is its `left` operand
and B its `right` one. The files, from the innermost loop outwards:

    instructions   One vector multiply-accumulate, for each operand type and instruction set
    microkernel    An MR x NR tile of accumulators, held in registers over one block of K
    packing        B, laid out in panels of NR columns; at compile time if it is constant
    epilogue       From a tile of accumulators to C: bias, activation, residual, store
    macrokernel    The loops over panels, K blocks and row tiles, on one thread
    tasks          The division of a GEMM, or of a fused pipeline of two, among threads

    rewrites       Graph rewrites that run first, and give the operands types that the target has
    winograd       3x3 convolutions as a batch of small GEMMs, with the same microkernel

Two things differ from BLIS. A is never packed: the microkernel reaches its rows through an
*indirection buffer* of pointers, as in XNNPACK. A convolution therefore needs no im2col; its K is
taps x channels, with a pointer for each row and tap. And the microkernel does not write C, but
leaves its accumulators in a small scratch tile for the epilogue.

K is counted in *steps*. One step is the KR elements that one instruction multiplies and sums in
each lane: 1 for float32, 2 for int16 and bfloat16, and 4 for bytes. A step of either operand is
thus as wide as an accumulator.

A new operand type or instruction needs a case in `instructions`, and `rewrites` must choose it.
The other files see only MR, NR and KR.
"""
