from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry_common import rules
from skerry_gateway.addresses import SINKHOLE, Addresses
from skerry_gateway.policy import Action, Opening, Policy, Speech
from skerry_gateway.refusal import Refusal

PUBLIC = IPv4Address("11.0.0.10")


def policy(allow, deny=""):
    uses = ((allow, rules.Use.ALLOW), (deny, rules.Use.DENY))
    return Policy(*(rules.parse([text] if text else [], use) for text, use in uses))


def opening(speech, name="", port=443, known_as=()):
    return Opening(PUBLIC, port, True, True, known_as, speech, name)


def addresses(*internal, own="11.0.0.1"):
    return Addresses(
        map(IPv4Network, internal), [IPv4Network("11.9.0.0/16")], IPv4Address(own).__eq__
    )


@pytest.mark.parametrize(
    "address",
    [
        *("169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
        *("127.1.2.3", "0.0.0.0", "10.0.0.1", "172.31.255.255", "192.168.1.1", "224.0.0.1"),
        *("255.255.255.255", "198.18.0.1", "11.0.0.1", "11.9.0.1"),
    ],
)
def test_metadata_private_and_own_addresses_are_closed_unless_listed(address):
    ip = IPv4Address(address)
    assert not addresses("10.77.0.0/16").is_open(ip, public_only=False)
    assert addresses(address).is_open(ip, public_only=False)
    assert not addresses(address).is_open(ip, public_only=True)


@given(st.ip_addresses(v=4))
def test_nothing_is_public_that_python_knows_is_not(address):
    assert not addresses().is_public(address) or (address.is_global and not address.is_multicast)


def test_the_sinkhole_is_never_open():
    assert not addresses("0.0.0.0/0").is_open(SINKHOLE, public_only=False)
    assert addresses().is_open(PUBLIC, public_only=True)


@pytest.mark.parametrize(
    ("allow", "deny", "has_secret", "expected"),
    [
        ("", "", False, None),
        ("a.test", "", False, None),
        ("tls://a.test", "", True, "by name"),
        ("tls://a.test:8443", "", False, None),
        ("*.test tls://a.test", "", False, "by name"),
        ("tls://*.test a.test", "", False, None),
        ("a.test tls://a.test", "", False, "by name"),
        ("tls://a.test", "a.test/admin", False, None),
        ("tls://*.test", "a.test", False, None),
        ("*", "", False, "by address"),
        ("*", "b.test", False, "by address"),
        ("*", "", True, None),
        ("*", "POST *", False, None),
        ("* a.test", "", False, None),
        ("11.0.0.0/24", "", False, "by address"),
        ("11.0.0.0/24:80", "", False, None),
        ("11.0.0.0/24", "11.0.0.10:443", False, None),
        ("GET *", "", False, None),
    ],
)
def test_when_tls_is_left_unread(allow, deny, has_secret, expected):
    to = policy(allow, deny).tunnel(opening(Speech.TLS, "a.test"), has_secret)
    assert (to and ("by address" if to.address else "by name")) == expected


@pytest.mark.parametrize(("allow", "is_unread"), [("tcp://a.test:80", True), ("*", False)])
def test_plain_http_is_read_for_a_secrets_sake_unless_a_rule_opts_out(allow, is_unread):
    connection = opening(Speech.HTTP, port=80, known_as=("a.test",))
    assert policy(allow).tunnel(connection, has_secret=False)
    assert bool(policy(allow).tunnel(connection, has_secret=True)) == is_unread


def test_an_address_rule_allows_no_lookup_and_a_narrow_deny_stops_none():
    with pytest.raises(Refusal):
        policy("11.0.0.0/24").judge_lookup("a.test")
    assert policy("a.test", "a.test:80, POST a.test").judge_lookup("a.test").text == "a.test"


def test_a_read_only_internet():
    reading, connection = policy("GET,HEAD *"), opening(Speech.TLS, "a.test")
    assert reading.judge_request(connection, "a.test", Action(["GET"], "/")).is_public_only
    for methods in (["POST"], ["GET", "POST"], ["get"]):
        with pytest.raises(Refusal, match="this method and path"):
            reading.judge_request(connection, "a.test", Action(methods, "/"))
    assert reading.tunnel(opening(Speech.OTHER), has_secret=False) is None


hosts = st.sampled_from(["a.test", "x.a.test", "b.test"])
name_rules = st.builds(
    str.format,
    st.sampled_from(["{}", "{}:80", "GET {}/p", "tls://{}", "tcp://{}:443"]),
    hosts | st.just("*.a.test"),
)
any_rules = name_rules | st.sampled_from(["*", "*:443", "GET *", "tls://*", "11.0.0.0/24"])
openings = st.builds(
    opening, st.sampled_from(Speech), hosts, st.sampled_from([80, 443, 22]), st.tuples(hosts)
)


def destinations(rules, connection, name):
    if found := rules.tunnel(connection, has_secret=False):
        return [found]
    try:
        return [rules.judge_request(connection, name, Action(["GET"], "/p"))]
    except Refusal:
        return []


@given(st.lists(name_rules, max_size=4), openings, hosts)
def test_rules_for_names_lead_only_to_those_names_and_never_to_the_guests_address(allow, way, host):
    for to in destinations(policy(" ".join(allow)), way, host):
        assert to.address is None
        assert (to.rule.covers_name(to.name), to.rule.covers_port(to.port)) == (True, True)


@given(st.lists(any_rules, max_size=4), openings, hosts)
def test_a_deny_wins_over_any_allow(allow, way, host):
    found = destinations(policy(" ".join(allow), "a.test"), way, host)
    assert "a.test" not in [to.name for to in found]
    if way.speech == Speech.TLS and way.name == host == "a.test":
        assert found == []
