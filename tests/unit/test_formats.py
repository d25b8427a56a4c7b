"""What a release stored goes on opening, and what a newer one stored is refused and left alone.

The samples are what version 1 wrote. A later version adds its own, and changes none of these.
"""

import base64
import hashlib
import json
import re
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from skerry.errors import DataLossError, FailedPreconditionError
from skerry.internal.v1.controller_pb2 import JoinRequest
from skerry.internal.v1.gateway_pb2 import Egress
from skerry_common import formats, tls
from skerry_common.installation import Installation
from skerry_common.layout import Layout
from skerry_common.settings import Settings
from skerry_dataplane.machines import Machines
from skerry_dataplane.vmm.driver import Shape
from skerry_gateway.sandboxes import Sandboxes, read_policy, write_policy
from skerry_gateway.spool import Spool
from skerry_services.api import tokens
from skerry_services.controller.servicer import NodeStreamServicer
from skerry_services.credential.authority import Authority
from skerry_services.credential.keyring import Keyring
from skerry_services.vm.manifests import Manifest, Manifests, Phase
from skerry_services.volume import manifests, objects, pages, transfer
from skerry_services.volume.pool import Lineage
from skerry_stack import authority, backups, status
from skerry_stack.install import prepare_home
from skerry_store import migrate

EGRESS = Egress(version=3, policy={"allow": ["a.test"]})
SEALED = bytes.fromhex("00000001f048d3aeda67197d828ae3e44b26cbcae51d9c2a3f5fd275b9cb92d2dd696772")
LAYER = {"stem": "snp-a.disk", "index_sha256": "ab", "pages": 2, "is_shared": False}


def read_shape(path):
    driver = SimpleNamespace(fingerprint="vmm 1")
    return Machines(Layout(path.parent), driver, 0)._read_shape(path.parent)


def read_policies(path):
    by_id = {}
    Sandboxes(by_id, path.parent, None, None, SimpleNamespace())
    return by_id[path.name].version, read_policy(path)


# By format: the file's name, its fields, how it is opened, and what that gives.
SAMPLES = {
    formats.HOME: ("home.json", {}, lambda path: prepare_home(Layout(path.parent)), None),
    formats.BACKUP: (
        *("backup.json", {"schema": 15}),
        *(lambda path: backups._check_versions(path.parent), None),
    ),
    formats.STORED_MANIFEST: (
        *(
            "snp-a.manifest.json",
            {"files": {"disk": {"size": 9, "layers": [LAYER]}}, "inherited": []},
        ),
        lambda path: manifests.Manifest.parse(path.read_bytes(), str(path)),
        manifests.Manifest({"disk": manifests.File(9, [manifests.Layer(**LAYER)])}, []),
    ),
    formats.SNAPSHOT_MANIFEST: (
        *("manifest.json", {"vmm": "vmm 1", "shape": {"vcpus": 2, "memory_mib": 256}}),
        *(read_shape, Shape(2, 256)),
    ),
    formats.SNAPSHOT_LINEAGE: (
        *("lineage.json", {"instance": "snp-a", "is_fragmented": True}),
        *(lambda path: Lineage.of(path.parent), Lineage("snp-a", True)),
    ),
    formats.NODE_MANIFEST: (
        "sbx-a.json",
        {"id": "sbx-a", "generation": 2, "memory_mib": 256, "phase": "running", "failure": ""},
        lambda path: Manifests(path.parent).get("sbx-a"),
        Manifest("sbx-a", 2, 256, Phase.RUNNING),
    ),
    formats.EGRESS_POLICY: ("sbx-a", {"egress": "CAMSCAoGYS50ZXN0"}, read_policies, (3, EGRESS)),
    formats.KEY_RING: (
        *("master-key", {"keys": {"1": "00" * 32}}),
        *(lambda path: Keyring(path, is_shared=False).open(SEALED, ["a", 1]), "kept"),
    ),
    formats.ENROLMENT: (
        "joined.json",
        {"node_key": "a", "gateway_key": "b", "node_token": "", "gateway_token": ""},
        *(lambda path: authority.current(Settings(home=path.parent)), None),
    ),
    formats.INSTALLATION: (
        "installation.json",
        {
            "vmm": "qemu",
            "firecracker_dir": "",
            "guest_image": "g",
            "base_image": "b",
            "uid_base": 7,
        },
        *(
            lambda path: Installation.read(Layout(path.parent)),
            Installation("qemu", "", "g", "b", 7),
        ),
    ),
    formats.STATUS: (
        "status.json",
        {
            **dict.fromkeys(("url", "vmm", "http_url", "e2b_url", "e2b_domain"), ""),
            "state": "running",
            "pid": 1,
            "start_ticks": "of another process",
            "services": [{"name": "api", "state": "running", "pid": 2, "restarts": 0}],
        },
        *(lambda path: status.read(path.parent), None),
    ),
}
each_sample = pytest.mark.parametrize("format", SAMPLES, ids=lambda format: format.name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It is a home, and stands in for that home's folder in /run too."""
    monkeypatch.setattr(Layout, "runtime", tmp_path)
    return tmp_path


def stored(folder, format, version, /, **more):
    name, fields, *_ = SAMPLES[format]
    if format == formats.HOME:
        (folder / "uid-base").write_text("7\n")
    (folder / name).write_text(json.dumps({"format": version, **fields, **more}))
    return folder / name


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusing(source, format):
    versions = f"is version {format.version + 1}, and the newest known here is {format.version}"
    message = f"{source} is from a newer Skerry: its {format.name} {versions}; upgrade"
    return pytest.raises(
        FailedPreconditionError,
        match=re.escape(message),
        check=lambda error: error.reason == "FORMAT_TOO_NEW",
    )


def test_the_table_has_every_format_at_its_version():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    rows = re.findall(r"^\| ([\w ]+) \| (\d+) \|", page, re.MULTILINE)
    known = [each for each in vars(formats).values() if isinstance(each, formats.Format)]
    listed = {formats.Format(name.lower(), int(version)) for name, version in rows}
    assert listed == {migrate.schema(), *known}


@each_sample
def test_the_first_version_opens(folder, format):
    *_, read, expected = SAMPLES[format]
    assert read(stored(folder, format, 1)) == expected


@each_sample
def test_a_newer_version_is_named_and_left_alone(folder, format):
    path = stored(folder, format, format.version + 1, a_new_field=1)
    before = contents(folder)
    with refusing(path, format):
        SAMPLES[format][2](path)
    assert contents(folder) == before


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b"{}", b'{"format": "1"}'])
def test_damage_is_not_taken_for_a_version(content):
    with pytest.raises(DataLossError, match="the file is damaged"):
        formats.HOME.loads(content, "the file")


def test_a_new_home_is_stamped_and_anothers_file_of_that_name_is_kept(tmp_path):
    prepare_home(Layout(tmp_path / "new"))
    assert json.loads((tmp_path / "new/home.json").read_text()) == {"format": formats.HOME.version}
    (tmp_path / "home.json").write_text("theirs")
    with pytest.raises(FailedPreconditionError, match="not Skerry's"):
        prepare_home(Layout(tmp_path))
    assert (tmp_path / "home.json").read_text() == "theirs"


def test_a_policy_is_read_as_written_and_a_torn_one_allows_nothing(tmp_path):
    write_policy(tmp_path / "sbx-a", EGRESS)
    (tmp_path / "sbx-b").touch()
    Sandboxes(by_id := {}, tmp_path, None, None, SimpleNamespace())
    assert (list(by_id), read_policy(tmp_path / "sbx-a")) == (["sbx-a"], EGRESS)


@pytest.mark.parametrize("command", [backups.make, backups.restore])
@pytest.mark.parametrize("newer", ["format", "schema"])
async def test_a_newer_backup_is_neither_restored_nor_replaced(folder, monkeypatch, command, newer):
    monkeypatch.setenv("SKERRY_HOME", str(folder))
    monkeypatch.setenv("SKERRY_DATABASE_URL", f"postgresql:///none?host={folder}")
    format = formats.BACKUP if newer == "format" else migrate.schema()
    stamp = stored(folder, formats.BACKUP, 1, **{newer: format.version + 1})
    (folder / "objects").mkdir()
    (folder / "database.dump").write_text("newer")
    before = contents(folder)
    with refusing(stamp, format):
        await command(folder)
    assert contents(folder) == before


async def test_a_spool_is_sent_unless_it_is_newer(tmp_path):
    async def send(batch):
        sent.extend((batch.batch_id, each.host, each.port, each.count) for each in batch.records)

    sent, newer = [], tmp_path / f"2-aud-b.{formats.AUDIT_SPOOL.version + 1}"
    line = '\n[3, 17, 1, "sbx-a", "http", "a.test", 80, "GET", "/", "a.test", "", ""]'
    (tmp_path / "1-aud-a.1").write_text(line)
    newer.write_text("unknown")
    with refusing(newer, formats.AUDIT_SPOOL):
        Spool(tmp_path, 1 << 20, send)
    other = newer.rename(tmp_path / "not-a-segment")
    await Spool(tmp_path, 1 << 20, send).flush()
    assert (sent, list(tmp_path.iterdir())) == ([("1-aud-a", "a.test", 80, 3)], [other])


async def test_a_stored_layer_gives_back_its_pages(tmp_path, monkeypatch):
    async def get(_, request, **__):
        return SimpleNamespace(content=by_digest[request.key.removeprefix("snp-a.disk.")])

    index = base64.b64decode(
        "KLUv/SR0zQIAQoYTFLAlHRYkcu1ulpjpbFJKYxp6m2QYxphREBCokOqYyhCDwCmojsqYqYbW/nwFZJI+WzDRCBsE"
        "Vd/24OVekmLr3mPL+2n+eYLXhfv1DcwBAgBAmYBxTTM4+A8S"
    )
    pack = base64.b64decode("KLUv/WQAH20AABhhYWICAPwHvti/D7BG5ryh")
    by_digest = {hashlib.sha256(each).hexdigest(): each for each in (index, pack)}
    monkeypatch.setattr(objects, "call", get)
    store = objects.Objects(SimpleNamespace(GetObject=None), None)
    layer = manifests.Layer("snp-a.disk", hashlib.sha256(index).hexdigest(), 4, False)
    (path := tmp_path / "disk").write_bytes(b"x" * 5 * 4096)
    for sha256, runs in await transfer._read_index(store, layer):
        pages.unpack(path, runs, await store.get(layer.stem, sha256), is_blank=False)
    assert path.read_bytes() == b"".join(bytes([byte]) * 4096 for byte in b"a\0\0bx")


def test_a_token_of_the_first_version_opens():
    """Its key is made here, so that the repository holds none."""
    new = Authority.new().mint(tls.JOIN)
    fields = {"authority": new.authority, "certificate": new.certificate, "key": new.key}
    fields |= {"node": "far", "controller": ["a.test:7421"], "credential": ["a.test:7423"]}
    packed = base64.urlsafe_b64encode(zlib.compress(json.dumps(fields).encode()))
    token = authority.read_token(f"skt1_{packed.decode().rstrip('=')}")
    assert {name: getattr(token, name) for name in fields} == fields


def test_a_newer_join_token_is_not_taken_for_a_damaged_one():
    rest = Authority.new().mint(tls.JOIN).line.partition("_")[2]
    assert authority.read_token(f"skt1_{rest}").holder.name == tls.JOIN
    with refusing("what --join was given", formats.TOKEN):
        authority.read_token(f"skt{formats.TOKEN.version + 1}_{rest}")


def test_an_access_token_stays_valid_and_one_that_says_more_than_is_known_is_not():
    def signed(text):
        return f"{text}.{tokens._seal(b'key', text)}"

    old = "sbx-a.read.key-a.WzcsICIvZiIsICJtZSJd"
    seal = "a8dc4b04056352a23492b41b7ec0c300900402512541357eeaacccf60802b25a"
    grant = tokens.Grant("sbx-a", tokens.Kind.READ, "key-a", 7, "/f", "me")
    assert tokens.read(b"key", f"{old}.{seal}") == grant
    longer = base64.urlsafe_b64encode(b'[7, "/f", "me", "once"]').decode().rstrip("=")
    for newer in ("sbx-a.unknown.key-a", f"sbx-a.read.key-a.{longer}", f"{old}."):
        assert tokens.read(b"key", signed(newer)) is None


async def test_a_newer_node_is_turned_away_before_its_reports_are_read():
    async def messages():
        version = formats.NODE_PROTOCOL.version + 1
        yield JoinRequest(hello={"node": {"name": "far"}, "protocol_version": version})

    with refusing("node 'far'", formats.NODE_PROTOCOL):
        await anext(NodeStreamServicer(None, None, lambda *_: None).Join(messages(), None))
