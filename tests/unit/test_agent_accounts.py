import pytest

from skerry_guest.agent.accounts import Account, find
from skerry_guest.protocol import Refusal


def test_users_come_from_the_templates_own_files(tmp_path):
    (tmp_path / "passwd").write_bytes(
        b"# a comment\nbroken:x:many:1::/:\nann:x:1000:100:\xff:/home/ann:/bin/bash\r\n"
    )
    (tmp_path / "group").write_text("sudo:x:27:bob,ann\nother:x:28:anna\n")
    ann = Account("ann", 1000, 100, (27,), "/home/ann", "/bin/bash")
    assert find("ann", tmp_path) == find("1000", tmp_path) == ann
    for name in ("broken", "-1", "4294967295", "²"):
        with pytest.raises(Refusal, match="passwd"):
            find(name, tmp_path)


def test_root_and_numbers_need_no_files(tmp_path):
    assert find("root", tmp_path).uid == 0
    assert find("77", tmp_path) == Account("77", uid=77, gid=0)


def test_a_group_may_follow_as_in_a_dockerfile(tmp_path):
    (tmp_path / "passwd").write_text("ann:x:1000:100::/home/ann:/bin/bash\n")
    (tmp_path / "group").write_text("sudo:x:27:ann\nstaff:x:50:\n")
    as_staff = Account("ann", 1000, 50, (), "/home/ann", "/bin/bash")
    assert find("ann:staff", tmp_path) == find("1000:50", tmp_path) == as_staff
    assert find("7:8", tmp_path) == Account("7", 7, 8)
    assert find("ann:root", tmp_path).gid == 0
    assert find("ann:", tmp_path) == find("ann", tmp_path)
    with pytest.raises(Refusal, match="group 'wheel'"):
        find("ann:wheel", tmp_path)
