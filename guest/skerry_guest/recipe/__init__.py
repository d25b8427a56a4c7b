"""Builds the guest and the `base` template from Debian's packages.

Each product is a folder in the cache, named for a digest of what went into it. It is built under
another name and renamed when whole, so an interrupted build is never mistaken for a finished one.
"""
