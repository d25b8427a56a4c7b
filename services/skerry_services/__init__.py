"""The services. Each is a process, `python -m skerry_services.NAME`, with the same shape.

`__main__` wires things up, `servicer` is the thin gRPC face, and the other modules are named for
the domain.
"""
