"""The proxy behind `get_host`: HTTP and WebSockets, to the servers in a guest.

The API decides who may come in. `visits` decides what is passed on, `tunnel` makes the connection,
and `relaying` and `splicing` do the I/O.
"""

from skerry_services.e2b.ports.relaying import carry

__all__ = ["carry"]
