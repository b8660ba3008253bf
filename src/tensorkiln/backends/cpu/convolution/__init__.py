"""The convolutions that would leave most of a GEMM's tile idle.

depthwise   Channels last, with one channel or a few in each group; a lane is a channel
strips      Its microkernel, which all layers of one window share
"""
