"""What runs inside a sandbox, and how it is built.

`agent` is the guest's first process. `recipe` builds the kernel, the initramfs, the tools drive
that carries the agent, and the `base` template. `protocol` and `wiring` are the two contracts that
the node shares with the guest. All but `recipe` use the standard library alone.
"""
