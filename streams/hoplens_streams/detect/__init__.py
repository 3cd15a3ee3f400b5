"""Detection, in four steps.

1. `windows`: rows become small summaries for each 5 seconds, in the partitions where they arise.
2. `expect`: what each summary should show, from the series' history and from its peers.
3. `alarm`: one sequential test on the difference. `stage` runs steps 2 and 3 for each group of series.
4. `causes`: a file for each family, with its signals, rules and advice. `incidents` applies them to alarms.
"""
