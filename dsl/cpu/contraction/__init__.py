"""The steps that map a contraction onto an MMA instruction.

iteration.py    its M, N and K, and the loops that a schedule has cut them into
operand.py      a factor as the values that the instruction multiplies
packing.py      B in panels
reads.py        how A and B reach the instruction
accumulator.py  the sums, with their zero points and scales
steps.py        what a schedule calls
"""
