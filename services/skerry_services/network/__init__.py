"""The network service: one namespace per machine, with taps, a firewall and no uplink."""
