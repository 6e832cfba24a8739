"""This module finds the key that a run's hosts share, and derives their TLS certificate from it."""

import codecs
import contextlib
import datetime
import hashlib
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tenure.job.errors import JobError

VARIABLE = "TENURE_SECRET"


def shared_key(env: Mapping[str, str]) -> bytes:
    """Returns `TENURE_SECRET`, or else the user's key file, which it makes if there is none.

    Raises `JobError` if the key is empty, or its file is unusable or open to other users.
    """
    if VARIABLE in env:
        if not (key := os.fsencode(env[VARIABLE]).strip()):
            raise JobError(f"{VARIABLE} is empty; give it a long random value, or unset it")
        return key
    path = key_file(env)
    try:
        if not path.exists():
            _make(path)
        key = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()  # An editor may add either.
        mode = path.stat().st_mode
    except OSError as error:
        raise JobError(
            f"several hosts need a shared key, and {path} cannot be used ({error.strerror}); set "
            f"{VARIABLE} to the same long random value on every host"
        ) from None
    if mode & 0o077:
        raise JobError(
            f"other users may read or change the hosts' key, {path}; run `chmod 600` on it, or "
            "delete it on every host if somebody may have read it"
        )
    if not key:
        raise JobError(f"the hosts' key, {path}, is empty; delete it, and a new one is made")
    return key


def key_file(env: Mapping[str, str]) -> Path:
    """Returns the key file's path, which is under `XDG_CONFIG_HOME` or `~/.config`."""
    folder = env.get("XDG_CONFIG_HOME", "")
    home = Path(folder if os.path.isabs(folder) else os.path.expanduser("~/.config"))
    return home / "tenure" / "secret"


def _make(path: Path) -> None:
    """Writes a new key. Hosts that share a home may all do so at once, and the first one wins."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # It has mode 600.
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def certificate_for(key: bytes) -> str:
    """Returns a self-signed certificate and its private key as PEM, the same on every host.

    Whoever connects sees the public half, and could test guesses of the key against it. So the
    derivation is slow on purpose.
    """
    from cryptography import x509  # A run on one host does without this import.
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    seed = hashlib.scrypt(key, salt=b"tenure hosts", n=1 << 14, r=8, p=1, dklen=32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tenure")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 2),  # A host's clock may be wrong.
        not_valid_after=datetime.datetime(9999, 1, 1),
    )
    pem = serialization.Encoding.PEM
    certificate = builder.sign(private, None).public_bytes(pem)
    private_key = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (certificate + private_key).decode()
