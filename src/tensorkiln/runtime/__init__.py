"""What all back ends share: a compiled program as plain data, and the means to run it.

- The interface to the driver: `protocol`, `cancellation`.
- A program: `instructions`, `executable`, `target`, and the `assembler` that makes one.
- A run: the `host` interface, `frame_pool`, `storage`, `threads`.
- A compile: `background`.
- Reports: `explanation`, `measurements`, `text_format`.
"""
