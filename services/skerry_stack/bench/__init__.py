"""`skerry bench`: what a create costs on this machine, beside what it is compared with.

Each measure is a module with one function, `measure`. It takes a `Trial`, which starts stacks and
bare rigs in temporary homes and has them take turns, and it returns a `Result`, which is plain
data. `run` goes through the measures, and `report` and `plot` show what they found.
"""
