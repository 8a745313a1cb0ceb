"""The CUDA back end. CuPy compiles the kernels in sources/ at run time, and these modules plan and launch them.

The plans and tables are those of the CPU. All work goes to the current stream of the current GPU.
"""
