"""What passes between a preview's visitor and the guest."""

import re
from pathlib import Path

import h11
import pytest

from skerry import errors
from skerry_services.api.previews import headers, limits
from skerry_services.api.previews.links import Origins

ORIGINS = Origins.parse("https://*.preview.test")
HOST, TOKEN, KEY = "prv-a.preview.test", "skp_" + "a" * 64, "skr_" + "b" * 64


def request(target="/", method="GET", **fields):
    named = [(name.replace("_", "-"), value) for name, value in fields.items()]
    return h11.Request(method=method, target=target, headers=[("Host", HOST), *named])


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        ("https://*.Preview.test/", "https://x.preview.test"),
        (" http://preview.test:8080", "http://x.preview.test:8080"),
        ("https://preview.test:443", "https://x.preview.test"),
    ],
)
def test_a_link_is_a_host_under_the_operators_domain(url, origin):
    assert Origins.parse(url).origin("x") == origin


@pytest.mark.parametrize(
    "url", ["a.test", "ftp://a.test", "http://10.0.0.1", "http://a.test/x", "http://a.test:0"]
)
def test_a_setting_that_gives_no_origins_is_named(url):
    with pytest.raises(errors.InvalidArgumentError, match="preview_url"):
        Origins.parse(url)


def test_no_credential_reaches_the_guest_and_its_own_do():
    asked = request(
        f"/a?x=1&skerry_token={TOKEN}&y=%20",
        Cookie=f"__Host-skerry_preview={TOKEN}; session=1",
        Skerry_Preview_Token=TOKEN,
        Referer=f"https://{HOST}/?skerry_token={TOKEN}",
        X_Api_Key=KEY,
        Authorization="Bearer the-apps-own",
        X_Forwarded_Host="forged.test",
    )
    passed = headers.to_guest(asked, ORIGINS)
    assert passed.target == b"/a?x=1&y=%20"
    assert {name.decode(): value.decode() for name, value in passed.headers} == {
        "host": HOST,
        "referer": f"https://{HOST}/",
        "authorization": "Bearer the-apps-own",
        "cookie": "session=1",
        "x-forwarded-host": HOST,
        "x-forwarded-proto": "https",
        "connection": "close",
    }


def test_connection_cannot_take_the_framing_away_or_switch_to_another_protocol():
    asked = request(
        Connection="content-length, x, upgrade", Content_Length="3", X="1", Upgrade="h2c"
    )
    passed = dict(headers.to_guest(asked, ORIGINS).headers)
    assert (passed[b"content-length"], passed.keys() & {b"x", b"upgrade"}) == (b"3", set())


def test_a_guest_sets_cookies_for_its_own_host_alone():
    fields = [
        ("Set-Cookie", "a=1; DOMAIN = .preview.test; Secure;domain=test"),
        ("Set-Cookie", "__host-skerry_preview=x"),
        ("Set-Cookie", "=skerry_preview=x"),
        ("Clear-Site-Data", '"cookies"'),
        ("Origin-Agent-Cluster", "?0"),
        ("Location", "http://localhost:3000/next"),
    ]
    assert headers.to_visitor(h11.Response(status_code=302, headers=fields), 3000, "https://x") == [
        (b"Set-Cookie", b"a=1; Secure"),
        (b"Location", b"https://x/next"),
        (b"Origin-Agent-Cluster", b"?1"),
    ]


def test_the_welcome_stays_on_its_host_and_its_cookie_needs_tls():
    asked = request(f"//elsewhere.test/?skerry_token={TOKEN}")
    welcome = dict(headers.welcome(asked, TOKEN, ORIGINS, 60))
    assert welcome[b"Location"].decode() == f"https://{HOST}//elsewhere.test/"
    cookie, *attributes = welcome[b"Set-Cookie"].decode().split("; ")
    assert {"Secure", "HttpOnly", "Max-Age=60"} <= set(attributes)
    assert headers.claim_of(request(Cookie=cookie), ORIGINS) == headers.Claim("cookie", [TOKEN])
    with pytest.raises(errors.UnauthenticatedError):
        headers.claim_of(request(Cookie=cookie.removeprefix("__Host-")), ORIGINS)


def test_the_cookie_serves_the_links_own_pages_and_plain_visits():
    headers.check_source(request(Origin=f"https://{HOST}"), ORIGINS)
    headers.check_source(request("/", "POST", Origin="null", Sec_Fetch_Site="same-origin"), ORIGINS)
    headers.check_source(request(Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document"), ORIGINS)
    for foreign in (
        request(Origin="https://prv-b.preview.test", Upgrade="websocket"),
        request(Sec_Fetch_Site="same-site", Sec_Fetch_Dest="script"),
        request("/", "POST", Sec_Fetch_Site="same-site", Sec_Fetch_Dest="document"),
    ):
        with pytest.raises(errors.PermissionDeniedError):
            headers.check_source(foreign, ORIGINS)


def test_the_page_has_every_limit():
    table = (Path(__file__).parents[2] / "docs/ports.md").read_text().partition("## Limits")[2]
    values = {value for name, value in vars(limits).items() if name.isupper()}
    assert values <= set(map(int, re.findall(r"\d+", table)))
