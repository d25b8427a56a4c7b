from skerry_common.installation import UID_BLOCK
from skerry_common.layout import Layout
from skerry_stack import identities


def test_a_new_home_avoids_a_block_in_which_something_runs(tmp_path, monkeypatch):
    # No process has a negative uid, and the other block holds root's.
    monkeypatch.setattr(identities, "_FIRST_UID", -UID_BLOCK)
    monkeypatch.setattr(identities, "_BLOCKS", 2)
    homes = [tmp_path / str(number) for number in range(20)]
    for home in homes:
        home.mkdir()
    assert {identities.uid_base(Layout(home)) for home in homes} == {-UID_BLOCK}
