import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

from skerry_services.credential.keyring import Keyring
from skerry_services.credential.vault import Vault, _context
from skerry_store import authority, secrets
from skerry_store.secrets import Binding, Place

BINDING = Binding(["example.com"], "Authorization: Bearer {}", "", 0, 0, 0, 0)


async def test_a_fork_gets_every_secret_though_the_master_key_is_rotated_meanwhile(
    tmp_path, monkeypatch
):
    (keyring := Keyring(tmp_path / "key", is_shared=False)).add_key()
    vault, rotation, copied = Vault(SimpleNamespace(transaction=nullcontext), keyring, None), [], []

    def stored(name):
        place = Place("org-a", "prj-a", "sbx-parent", name)
        sealed = keyring.seal(keyring.newest, f"value of {name}", _context(name, place, BINDING))
        return SimpleNamespace(id=name, place=place, binding=BINDING, ciphertext=sealed, labels={})

    async def own(database, sandbox_id):
        rows = [stored("a"), stored("b")]
        rotation.append(asyncio.create_task(vault.rotate("", "")))
        await asyncio.sleep(0)
        return rows

    async def record(caller, place, binding, value, *rest):
        await rotation[0]
        copied.append(value)

    monkeypatch.setattr(authority, "lock", AsyncMock(return_value=stored("root").ciphertext))
    monkeypatch.setattr(secrets, "lock_all", AsyncMock(return_value=[]))
    monkeypatch.setattr(secrets, "own", own)
    vault._reseal, vault.set = AsyncMock(), record
    await vault.copy(None, "sbx-parent", ["sbx-child"])
    assert (keyring.newest, copied) == (2, ["value of a", "value of b"])
