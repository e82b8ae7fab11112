"""Reliability studies. Each is a command that prints Markdown tables, and `--quick` runs it as a smoke test.

The commands are `random_targets`, `coverage`, `hard_inputs`, `false_alarms`, `stopping`, `resources` and `kills`, as in
`python -m benchmarks.reliability.kills`.
"""
