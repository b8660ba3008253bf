"""The kernels of the operators in `schedule.standalone`.

    sorting          `TopK`, sorting and searching
    compaction       `NonZero`
    suppression      Non-maximum suppression
    interpolation    Linear sampling, for `GridSample`, `DeformConv` and `CropAndResize`
    regions          `RoiAlign` and `MaxRoiPool`, and their gradients
    fourier          The Fourier transform of a group of signals
    determinants     `Det`

`writers` pairs them with the operators. They are made of:

    pointers         Typed addresses, and scanning memory for the elements that pass a test
    sorts            The shared functions that sort keys, and that select the smallest
    channels         Looping over the channels of a pixel, a few vectors at a time
    butterflies      The passes of the Fourier transform
"""
