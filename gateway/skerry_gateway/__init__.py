"""The egress gateway: the only way out of a sandbox.

The network service hands it the sockets that listen inside each sandbox's namespace, so the
listener that a packet reached says whose it is. `lookups` answers DNS. `connection` reads how a TCP
connection opens and asks `policy`, which is pure, what to do with it: `tunnel` it, or terminate it
and judge each request in `http`. What the guest dialled is never trusted to be the name that it
claims: `dialer` resolves that name itself, and `addresses` vets the answer.

`leases` keeps each sandbox's secrets for as long as the credential service renews them, and
`redaction` takes them out of what comes back. Every decision goes to the `spool`. All of a
sandbox's work is charged to its `share`, so that one sandbox cannot starve another.
"""
