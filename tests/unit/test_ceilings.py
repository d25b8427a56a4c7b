from ipaddress import IPv4Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry_common import ceilings, rules
from skerry_gateway.capped import Capped
from skerry_gateway.policy import Action, Opening, Policy, Speech
from skerry_gateway.refusal import Refusal

PUBLIC = IPv4Address("11.0.0.10")
BY_NAME = [
    *("a.test", "*.test", "*.a.test", "b.a.test:443,8443", "GET a.test", "GET,POST *.test/docs"),
    *("a.test/docs/v1", "a.test/docs2", "tls://a.test", "tls://*.test:400-500", "GET *", "tls://*"),
    *("*", "*:443"),
]
ANY = [
    *BY_NAME,
    "tcp://a.test:22",
    "tcp://*.test:443",
    "11.0.0.0/24",
    "11.0.0.10:80",
    "11.0.1.0/24",
]
NAMES = ("a.test", "b.a.test", "c.test", "example.com")
ACTIONS = [Action([m], p) for m in ("GET", "POST") for p in ("/", "/docs", "/docs/v1/x", "/docs2")]
PORTS = (22, 80, 443, 8443)


def lists(texts):
    return st.lists(st.sampled_from(texts), max_size=3).map(parse)


def parse(texts, use=rules.Use.ALLOW):
    return rules.parse(texts, use)


def allows(policy, *request):
    try:
        return bool(policy.judge_request(*request))
    except Refusal:
        return False


def requests():
    for name in NAMES:
        for port in PORTS:
            opening = Opening(PUBLIC, port, True, True, (name,), Speech.TLS, name)
            yield from ((opening, name, action) for action in ACTIONS)


@settings(max_examples=200)
@given(lists(ANY), lists(ANY))
def test_no_request_passes_that_either_would_refuse(own, ceiling):
    capped, both = Capped(own, (), ceiling, ()), (Policy(own), Policy(ceiling))
    for request in requests():
        assert not allows(capped, *request) or all(allows(each, *request) for each in both)


@given(lists(BY_NAME), lists(BY_NAME))
def test_among_names_whatever_both_allow_passes(own, ceiling):
    capped, both = Capped(own, (), ceiling, ()), (Policy(own), Policy(ceiling))
    for request in requests():
        assert allows(capped, *request) == all(allows(each, *request) for each in both)


@settings(max_examples=200)
@given(lists(ANY), lists(ANY))
def test_nothing_passes_unread_unless_one_of_the_ceilings_rules_lets_it(own, ceiling):
    capped = Capped(own, (), ceiling, ())
    for speech in Speech:
        for port in PORTS:
            for name in NAMES:
                opening = Opening(
                    PUBLIC, port, True, True, (name,), speech, name * (speech == Speech.TLS)
                )
                if capped.tunnel(opening, has_secret=False):
                    assert any(Policy([bound]).tunnel(opening, False) for bound in ceiling)


def test_a_star_that_is_cut_down_to_a_name_is_still_for_the_public_internet_alone():
    opening = Opening(PUBLIC, 443, True, True, (), Speech.TLS, "a.test")
    for own, is_public_only in (("*", True), ("a.test", False)):
        capped = Capped(parse([own]), (), parse(["tls://a.test"]), ())
        assert capped.judge_request(opening, "a.test", ACTIONS[0]).is_public_only == is_public_only
        assert capped.tunnel(opening, has_secret=True) is None


def test_a_refusal_says_whose_rule_is_missing():
    capped = Capped(parse(["*.test"]), (), parse(["*"]), parse(["c.test"], rules.Use.DENY))
    for name, cause in (("c.test", "egress ceiling"), ("example.com", "no rule allows it")):
        with pytest.raises(Refusal, match=cause):
            capped.judge_lookup(name)


def test_the_pieces_are_bounded():
    own, ceiling = (
        parse([form.format(n) for n in range(1, 257)]) for form in ("*:{}", "h{}.test:*")
    )
    assert len(ceilings.narrow(own, ceiling)) == ceilings.MAX_PIECES
