"""The folder of secrets that the replicas of a control side share. All of this works offline."""

from pathlib import Path

from skerry.errors import FailedPreconditionError
from skerry_common import files, renewal, tls
from skerry_services.credential import authority, keyring
from skerry_store import keys

# By service, the files that it reads. The token for nodes is read by none.
FILES = {
    "api": (renewal.token_file("api"), keys.FIRST_KEY_FILE),
    "controller": (renewal.token_file("controller"),),
    "credential": (authority.FILE, keyring.SHARED_FILE),
}


def init(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(each.name != "lost+found" for each in folder.iterdir()):
        raise FailedPreconditionError(
            f"{folder} is not empty, and may hold the only copy of a master key; give a new folder"
        )
    files.rewrite(folder / keys.FIRST_KEY_FILE, f"{keys.generate()}\n".encode())
    keyring.Keyring(folder / keyring.SHARED_FILE, is_shared=False).add_key()
    write_authority(folder)


def write_authority(folder: Path) -> None:
    """A new one, with new tokens. It is written last, and so shows that they are all there."""
    made = authority.Authority.new()
    for holder, token in {
        "api": made.mint(tls.token_name(tls.API)),
        "controller": made.mint(tls.token_name(tls.CONTROLLER)),
        "node": made.mint(tls.JOIN, made.first_join_token_id),
    }.items():
        files.rewrite(folder / renewal.token_file(holder), token.serialize())
    files.rewrite(folder / authority.FILE, made.serialize())


def replace_authority(folder: Path) -> None:
    # A mistyped folder would otherwise be given an authority and no master key.
    open_keyring(folder)
    write_authority(folder)


def open_keyring(folder: Path) -> keyring.Keyring:
    return keyring.Keyring(folder / keyring.SHARED_FILE, is_shared=True)
