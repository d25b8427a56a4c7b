from skerry_guest.protocol import Call

CALLS: dict[str, Call] = {}
