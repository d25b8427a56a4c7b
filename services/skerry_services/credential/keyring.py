"""The master key, in a file that only this service can read. It never goes into the database."""

import json
import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from skerry.errors import DataLossError
from skerry_common import files

_FORMAT = 1
_NUMBER_BYTES, _NONCE_BYTES = 4, 12


class Keyring:
    """It has one key, but for the middle of a rotation.

    Ciphertext is the key's number, a nonce, and AES-256-GCM's output.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._keys: dict[int, bytes] = {}
        if path.exists():
            try:
                saved = json.loads(path.read_bytes())
                keys = saved["keys"] if saved["format"] == _FORMAT else None
                self._keys = {int(number): bytes.fromhex(key) for number, key in keys.items()}  # type: ignore[union-attr]
            except (ValueError, KeyError, TypeError, AttributeError):
                raise DataLossError(
                    f"{path} is damaged, or from a newer Skerry; restore it from a backup"
                ) from None

    def __len__(self) -> int:
        return len(self._keys)

    def add_key(self) -> None:
        self._save({**self._keys, max(self._keys, default=0) + 1: os.urandom(32)})

    def drop_old_keys(self) -> None:
        self._save(dict([max(self._keys.items())]))

    def seal(self, plaintext: str, context: object) -> bytes:
        """It opens only with the same context, which is anything that JSON can hold."""
        (number, key), nonce = max(self._keys.items()), os.urandom(_NONCE_BYTES)
        sealed = AESGCM(key).encrypt(nonce, plaintext.encode(), json.dumps(context).encode())
        return number.to_bytes(_NUMBER_BYTES) + nonce + sealed

    def open(self, sealed: bytes, context: object) -> str:
        number, rest = int.from_bytes(sealed[:_NUMBER_BYTES]), sealed[_NUMBER_BYTES:]
        nonce, ciphertext = rest[:_NONCE_BYTES], rest[_NONCE_BYTES:]
        try:
            cipher = AESGCM(self._keys[number])
            return cipher.decrypt(nonce, ciphertext, json.dumps(context).encode()).decode()
        except (KeyError, ValueError, InvalidTag):
            raise DataLossError(
                f"the database holds keys that {self.path} does not open; restore the file that "
                "goes with this database",
                "WRONG_MASTER_KEY",
            ) from None

    def _save(self, keys: dict[int, bytes]) -> None:
        saved = {"format": _FORMAT, "keys": {number: key.hex() for number, key in keys.items()}}
        files.write_atomically(self.path, json.dumps(saved).encode(), durable=True)
        self._keys = keys
