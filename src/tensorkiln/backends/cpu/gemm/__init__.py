"""Matrix products and convolutions (GEMM): microkernels, packing, and the loops around them."""
