"""Compiles a JAX function to one function in machine code, through LLVM.

XLA cannot put a native call inside a kernel, and its runtime between kernels about doubles the cost of a cheap step.
"""
