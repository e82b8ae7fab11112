"""Each module defines `FEATURES`, which maps a name to (function of a size, (smaller size, unit), baseline).

A baseline is a label and a function of the size and the feature's result. It may return a multiplier for its time.
"""
