"""The nftables rules of every machine's namespace."""

from skerry_guest.wiring import AGENT_PORT, CONTROL, TRAFFIC

TCP_PORT = 1
DNS_PORT = 53

# The namespace has no route out, so these rules are a second wall. TCP and DNS, to any address, go
# to the gateway's listeners. The rest is refused at once, so that a program in the guest falls back
# or fails instead of waiting, and so are TCP and DNS while the gateway is down.
RULES = f"""
table inet skerry {{
    chain from_guest {{
        type filter hook prerouting priority mangle; policy drop;
        iifname "{CONTROL.tap}" jump control
        iifname "{TRAFFIC.tap}" ip saddr {TRAFFIC.guest_address} jump traffic
    }}
    chain control {{
        tcp flags & (syn | ack) == syn drop
        ip saddr {CONTROL.guest_address} ip daddr {CONTROL.host_address} tcp sport {AGENT_PORT} accept
    }}
    chain traffic {{
        meta l4proto tcp tproxy ip to :{TCP_PORT} accept
        udp dport 53 tproxy ip to :{DNS_PORT} accept
        meta l4proto tcp reject with tcp reset
        reject with icmpx type port-unreachable
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop;
    }}
}}
"""  # noqa: E501
