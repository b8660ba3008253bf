"""The opencl and cuda back ends. They share all but a header of macros and a thin driver."""
