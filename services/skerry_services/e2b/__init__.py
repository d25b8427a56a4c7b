"""E2B's wire protocol, as a translation onto the public gRPC API.

It keeps nothing, and can do nothing that its caller could not: each call upstream carries the
caller's own key or token. One listener serves E2B's three surfaces. `control` is its REST API,
`envd` is the daemon that its guests run, and `ports` is its proxy to a guest's own servers.
"""
