import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.errors import InvalidArgumentError
from skerry_common import hostnames, rules
from skerry_common.rules import Use

labels = st.text("abxyz019-_", min_size=1, max_size=8)
names = st.lists(labels, max_size=3).map(lambda parts: ".".join([*parts, "test"]))


def spelt(text, use=Use.ALLOW):
    return [rule.text for rule in rules.parse([text], use, {"two": ["a.test", "https://b.test"]})]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  API.Example.COM.\r\n", ["api.example.com"]),
        ("\ufeffa.test", ["a.test"]),
        ("https://a.test/", ["a.test:443"]),
        ("HTTP://a.test:8080/v1/", ["a.test:8080/v1"]),
        ("wss://a.test/socket", ["a.test:443/socket"]),
        ("a.test, b.test,,a.test\nc.test,", ["a.test", "b.test", "c.test"]),
        ("a.test:443,80,8000-8099,b.test", ["a.test:80,443,8000-8099", "b.test"]),
        ("1.2.3.4:80,5.6.7.8", ["1.2.3.4:80", "5.6.7.8"]),
        ("a.test:80,163.test", ["a.test:80", "163.test"]),
        ("post, get a.test/x/**, b.test", ["GET,POST a.test/x", "b.test"]),
        ("GET *", ["GET *"]),
        ("*.Bücher.test", ["*.xn--bcher-kva.test"]),
        ("a.test/é/%7e", ["a.test/%C3%A9/~"]),
        ("10.0.0.0/8:5432", ["10.0.0.0/8:5432"]),
        ("tcp://1.2.3.4/32", ["1.2.3.4"]),
        ("http://1.2.3.4/", ["1.2.3.4:80"]),
        ("TCP://db.test:5432", ["tcp://db.test:5432"]),
        ("tls://*", ["tls://*"]),
        ("tls://1.2.3.4", ["1.2.3.4:443"]),
        ("query/, trace.", ["query.", "trace."]),
        ("a.test:80, 443", ["a.test:80,443"]),
        ("a.test:*", ["a.test:1-65535"]),
        ("@Two", ["a.test", "b.test:443"]),
    ],
)
def test_a_rule_is_read_as_it_was_meant(text, expected):
    assert spelt(text) == expected
    assert [again for rule in expected for again in spelt(rule)] == expected


def test_a_pasted_url_denies_the_site_on_every_port():
    assert spelt("https://a.test/, tls://b.test, @two", Use.DENY) == ["a.test", "b.test"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("GET", "needs a host"),
        ("a..test", "is not a name"),
        ("a.test;b.test", "is not a name"),
        ("0x7f.1", "is not a name"),
        ("2130706433", "not an IPv4 address"),
        ("010.0.0.1", "not an IPv4 address"),
        ("10.0.0.1/8", "did you mean 10.0.0.0/8"),
        ("10.0.0.0/33", "not an IPv4 address"),
        ("2001:db8::/32", "no IPv6"),
        ("[::1]:80", "no IPv6"),
        ("a*.test", "whole first label"),
        (".a.test", "whole first label"),
        ("a.test:", "no port"),
        ("a.test:65536", "a port is from"),
        ("a.test:90-80", "a port is from"),
        ("a.test:https", "a port is from"),
        ("ssh://a.test", "write tcp://HOST:PORT"),
        ("tcp://a.test", "needs a port"),
        ("GET tls://a.test", "sees no methods"),
        ("GET 1.2.3.4", "need a name"),
        ("a.test/*/x", "no wildcard inside"),
        ("a.test/..%2fx", "read differently"),
        ("a.test/x?token=hunter2", "cut it at"),
        ("https://me:hunter2@a.test", "user or password"),
        ("https://me:hun/ter2@a.test", "is wrong"),
        ("git@a.test:me/repo", "user or password"),
        ("@three", "choose from @two"),
        (f"a.test/{'x' * 600}", "longer than 512"),
    ],
)
def test_a_malformed_rule_is_named_with_its_fault(text, cause):
    with pytest.raises(InvalidArgumentError, match=f"^the rule '.*{cause}") as error:
        spelt(text)
    assert "ter2" not in str(error.value)


def test_denying_everything_is_refused_as_it_would_undo_every_allow():
    with pytest.raises(InvalidArgumentError, match="denied already"):
        spelt("*", Use.DENY)


pieces = st.sampled_from(
    [*"*.:/,@-% é\\", "a", "test", "GET ", "get", "tls://", "tcp://", "1.2.3.4", "80"]
)


@given(st.lists(pieces, max_size=9).map("".join) | st.text(max_size=20), st.sampled_from(Use))
def test_any_text_is_refused_cleanly_or_has_a_spelling_that_means_the_same(text, use):
    try:
        parsed = rules.parse([text], use)
    except InvalidArgumentError:
        return
    for rule in parsed:
        (again,) = rules.parse([rule.text], use)
        assert [getattr(again, part) for part in rule.__slots__] == [
            getattr(rule, part) for part in rule.__slots__
        ]


@given(names, st.randoms(), st.booleans())
def test_every_spelling_of_a_name_is_that_name(name, random, has_dot):
    spelling = "".join(random.choice((char, char.upper())) for char in name) + "." * has_dot
    assert hostnames.canonical(spelling) == name


@given(st.text(max_size=30) | st.builds("{}{}{}".format, names, st.characters(), names))
def test_a_canonical_name_is_plain_and_stays_as_it_is(text):
    if name := hostnames.canonical(text):
        assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_.")
        assert hostnames.canonical(name) == name
        assert all(name.split("."))


@given(names, names)
def test_a_pattern_matches_by_whole_labels(pattern, name):
    wanted, found = pattern.split("."), name.split(".")
    assert hostnames.matches(pattern, name) == (found == wanted)
    is_under = len(found) > len(wanted) and found[-len(wanted) :] == wanted
    assert hostnames.matches(f"*.{pattern}", name) == is_under


@given(names, labels)
def test_no_look_alike_matches(name, extra):
    for look_alike in (
        f"{extra}{name}",
        f"{extra}-{name}",
        f"{name}{extra}",
        f"{name}.{extra}.evil",
    ):
        assert not hostnames.matches(name, look_alike)
        assert not hostnames.matches(f"*.{name}", look_alike)
