"""HTTP through the gateway.

`http1` and `http2` each turn their protocol into `messages` and back, towards the guest and towards
upstreams, so either can be carried to either. No byte of a guest's framing is passed on. Between
them, `exchange` has each request read by `vetting`, judged and given its secrets, and has the
response cleaned by `scrubbing`.
"""
