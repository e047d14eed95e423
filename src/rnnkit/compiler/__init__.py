"""Compiles one time step into kernels for a whole ragged batch: trace, differentiate, schedule, emit, launch.

No cell is known here by name.
"""
