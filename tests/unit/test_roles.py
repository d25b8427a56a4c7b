import pytest

from skerry.errors import PermissionDeniedError
from skerry.v1.role_pb2 import ROLE_OPERATOR, ROLE_VIEWER
from skerry_services.api import roles
from skerry_services.api.http.routes import ROUTES


def test_every_method_states_a_role():
    assert [name for name, role in roles.LEAST.items() if not role] == []


def test_a_method_with_no_role_is_refused_even_to_an_operator(monkeypatch):
    monkeypatch.setitem(roles.LEAST, "ListSandboxes", 0)
    for method in ("ListSandboxes", "Unheard"):
        with pytest.raises(PermissionDeniedError, match="states no role"):
            roles.check_method(ROLE_OPERATOR, method)


def test_a_viewer_can_only_get():
    open_to_viewers = [each for each in ROUTES if roles.LEAST[each.method.name] == ROLE_VIEWER]
    # That one needs no key at all.
    assert [each.method.name for each in open_to_viewers if each.verb != "GET"] == [
        "RedeemSignature"
    ]
