"""The GEMM for block-quantised weights.

B stays packed: a lane loads a *word* of 32 bits, which holds consecutive codes of one column. So a
block's scales apply as one vector, and no horizontal sums remain. K is summed in *groups* that lie
within one block, and each group's sums are scaled and added to the tile.

- If activations are to be rounded to bytes, each task packs its rows of A so. The microkernel
  unpacks a word once for all the rows of its tile, and multiplies bytes.
- Otherwise it decodes words to floats. With more than one tile of rows, a panel is decoded once
  into scratch memory instead, for the ordinary microkernel.
"""
