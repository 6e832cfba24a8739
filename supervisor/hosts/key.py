"""The key that a run's hosts share, and the certificate by which each proves that it has it."""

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
    """`TENURE_SECRET`, or else the user's key file, which is made if there is none yet."""
    if VARIABLE in env:
        if not (key := os.fsencode(env[VARIABLE]).strip()):
            raise JobError(f"{VARIABLE} is empty; give it a long random value, or unset it")
        return key
    path = key_file(env)
    try:
        if not path.exists():
            _make(path)
        key, mode = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip(), path.stat().st_mode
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
    folder = env.get("XDG_CONFIG_HOME", "")
    home = Path(folder if os.path.isabs(folder) else os.path.expanduser("~/.config"))
    return home / "tenure" / "secret"


def _make(path: Path) -> None:
    """Hosts that share a home may all get here at once. The first one's key stands."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # It has mode 600.
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def certificate_for(key: bytes) -> str:
    """A private key and its self-signed certificate, as PEM. Every host derives the same text.

    Whoever connects sees the public half, so deriving it is slow on purpose, against guessing.
    """
    from cryptography import x509  # A run on one host does without this import.
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    seed = hashlib.scrypt(key, salt=b"tenure hosts", n=1 << 14, r=8, p=1, dklen=32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tenure")])
    always = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)  # Clocks may be wrong.
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, *always)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    certificate = builder.sign(private, None).public_bytes(pem)
    return (
        certificate + private.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    ).decode()
