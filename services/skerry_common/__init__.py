"""What the services share: settings, the layout of a home, serving and calling, and telemetry."""
