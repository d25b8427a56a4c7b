"""The check against the last release. Each baseline here is today's surface with a past made up."""

import os
import subprocess
from pathlib import Path

from baseline.names import breaks, listed

SCRIPT = Path(__file__).parents[2] / "scripts/baseline"


def test_a_renamed_field_and_a_lost_flag_each_fail_and_block_a_renewal(tmp_path):
    def baseline(*arguments):
        env = os.environ | {"BASELINE": str(tmp_path)}
        run = subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True)
        return run.returncode, run.stdout + run.stderr

    assert baseline("renew", "--force") == (0, "")
    proto, names = tmp_path / "protos/skerry/v1/volume.proto", tmp_path / "names.txt"
    today = proto.read_text()
    proto.write_text(today.replace("size_mib", "size"))
    status, said = baseline("check")
    assert (status, 'changed name from "size" to "size_mib"' in said) == (1, True), said

    proto.write_text(today)
    names.write_text(names.read_text() + "cli skerry ls --long\n")
    status, said = baseline("renew")
    assert (status, said.splitlines()[0]) == (1, "gone: cli skerry ls --long")
    assert "--long" in names.read_text()


def test_each_kind_of_name_is_listed():
    assert listed() >= {
        "http GetVolume route GET /v1/volumes/{volume}",
        "cli skerry volume create --size VALUE",
        "cli skerry volume create requires argument 1",
        "python Client.templates.builds.cancel takes build at 1",
        "python Client.projects.create takes vcpus",
        "python Sandbox.files.read requires path",
        "python Volume.size_mib",
        "python errors.NotFoundError",
        "mcp tools.run_command takes cwd",
        "setting warm_slots",
        "constant VOLUME_IN_USE",
    }


def test_an_edit_to_a_released_migration_is_a_break_and_another_migration_is_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("baseline.names.MIGRATIONS", tmp_path)
    (first := tmp_path / "0001_table.sql").write_text("CREATE TABLE a ();")
    released = listed()
    (tmp_path / "0002_more.sql").write_text("CREATE TABLE b ();")
    assert breaks(released, listed()) == []
    first.write_text("CREATE TABLE c ();")
    (broken,) = breaks(released, listed())
    assert broken.startswith("gone: migration 0001_table.sql ")


def test_only_what_asks_more_of_an_existing_program_is_a_break():
    released = {"get", "get takes id", "get requires id"}
    assert breaks(released, {"get", "get takes id", "get takes at", "put", "put requires id"}) == []
    assert breaks(released, released | {"get requires at"}) == ["new: get requires at"]
    assert breaks(released, {"get"}) == ["gone: get takes id"]
