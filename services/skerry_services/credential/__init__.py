"""The credential service: secrets, their leases and rates, the audit log, and the authorities."""
