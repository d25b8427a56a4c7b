"""The master key, in a file that only this service can read. It never goes into the database."""

import hashlib
import json
import os
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from skerry._pem import read_file
from skerry.errors import DataLossError
from skerry_common import files, formats
from skerry_common.settings import Settings

SHARED_FILE = "master-key"

_NUMBER_BYTES, _NONCE_BYTES = 4, 12


class Keyring:
    """It has one key, but for the middle of a rotation.

    Ciphertext is the key's number, a nonce, and AES-256-GCM's output.
    """

    def __init__(self, path: Path, *, is_shared: bool) -> None:
        self.path = path
        # With other replicas. Only the operator changes such a file.
        self.is_shared = is_shared
        self._keys: dict[int, bytes] = {}
        self.reload()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        name = SHARED_FILE if settings.cluster_secrets else "master-key.json"
        return cls(settings.secret("credential", name), is_shared=bool(settings.cluster_secrets))

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def newest(self) -> int:
        return max(self._keys, default=0)

    @property
    def fingerprint(self) -> str:
        """Of the newest key."""
        return hashlib.sha256(b"fingerprint" + self._keys[self.newest]).hexdigest()[:16]

    def reload(self) -> None:
        if not (self.is_shared or self.path.exists()):
            return
        try:
            keys = formats.KEY_RING.loads(read_file(self.path), self.path)["keys"]
            self._keys = {int(number): bytes.fromhex(key) for number, key in keys.items()}
        except (DataLossError, ValueError, KeyError, TypeError, AttributeError):
            raise DataLossError(f"{self.path} is damaged; restore it from a backup") from None

    def add_key(self) -> None:
        self._save({**self._keys, self.newest + 1: os.urandom(32)})

    def drop_keys_before(self, number: int) -> None:
        self._save({each: key for each, key in self._keys.items() if each >= number})

    def seal(self, number: int, plaintext: str, context: object) -> bytes:
        """It opens only with the same context, which is anything that JSON can hold."""
        nonce = os.urandom(_NONCE_BYTES)
        sealed = self._cipher(number).encrypt(nonce, plaintext.encode(), _spell(context))
        return number.to_bytes(_NUMBER_BYTES) + nonce + sealed

    def open(self, sealed: bytes, context: object) -> str:
        cipher, rest = self._cipher(number_of(sealed)), sealed[_NUMBER_BYTES:]
        try:
            return cipher.decrypt(
                rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], _spell(context)
            ).decode()
        except (ValueError, InvalidTag):
            raise self._wrong_key() from None

    def _cipher(self, number: int) -> AESGCM:
        if number not in self._keys and self.is_shared:
            self.reload()
        try:
            return AESGCM(self._keys[number])
        except (KeyError, ValueError):
            raise self._wrong_key() from None

    def _wrong_key(self) -> DataLossError:
        return DataLossError(
            f"the database holds keys that {self.path} does not open; restore the file that "
            "goes with this database",
            "WRONG_MASTER_KEY",
        )

    def _save(self, keys: dict[int, bytes]) -> None:
        saved = {"keys": {number: key.hex() for number, key in keys.items()}}
        files.rewrite(self.path, formats.KEY_RING.dumps(saved))
        self._keys = keys


def number_of(sealed: bytes) -> int:
    return int.from_bytes(sealed[:_NUMBER_BYTES])


def _spell(context: object) -> bytes:
    return json.dumps(context).encode()
