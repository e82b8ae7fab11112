"""The checks of a run, and the problems that they report.

`model_checks`, `mode_search` and `tail_probes` evaluate the model, and record `Findings` while the run lasts. The other
checks read only a `RunResult`, so they also work on a loaded fit.
"""
