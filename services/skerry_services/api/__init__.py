"""The public API: checks keys and requests, records intent, and relays calls to guests."""
