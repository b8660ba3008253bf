"""The kernels of the operators in `schedule.standalone`.

writers          Which function writes each operator's kernel
pointers         Typed addresses, and scanning memory for the elements that pass a test
sorts            The shared functions that sort keys, and that select the smallest
sorting          `TopK`, sorting and searching
compaction       `NonZero`
suppression      Non-maximum suppression
regions          `RoiAlign` and `MaxRoiPool`, and their gradients
fourier          The Fourier transform of a group of signals
butterflies      Its passes
determinants     `Det`
"""
