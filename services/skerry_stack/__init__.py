"""One machine's stack: set-up, the supervisor behind `skerry up`, and `skerry doctor`."""
