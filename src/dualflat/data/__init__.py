"""Reading parameters, data and weights as users hold them, and summing over the data's rows.

`reader.py` turns the user's arrays and frames into `Data`. A `Dataset` adds batches, files and
devices. It loads as a `Table` in memory or a `Stream` from disk, and solvers sum over either one.
"""
