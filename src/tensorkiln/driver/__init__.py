"""The compiler's driver: from a source to a runner, and from inputs to the variant that runs them.

Start at `compiler.compile_source` and `compiled_model.CompiledModel.run`.
"""
