"""What the services say to each other. No client needs it."""
