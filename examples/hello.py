"""Runs one command in a new sandbox, which is deleted at the end of the block."""

from skerry import Client

with Client().create() as sandbox:
    result = sandbox.run("python3 -c 'print(6 * 7)'")
    print(result.stdout, end="")
