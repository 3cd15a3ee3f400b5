"""Step 2: what each sample should show, and how much its value speaks for a fault.

Expectations are fixed for a block of steps and learned anew between blocks. So all samples of a block can
be weighed at once, and the cost follows the rows, not the time that they span.
"""
