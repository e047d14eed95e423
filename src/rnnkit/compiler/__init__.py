"""Compiles a recurrent cell into CPU kernels that run whole batches: trace, differentiate, schedule, emit, launch.

No cell is known here by name.
"""
