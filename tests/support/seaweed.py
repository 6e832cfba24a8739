"""SeaweedFS as an S3 server on loopback, with made-up keys."""

import contextlib
import json
import os
import shutil
import subprocess
from unittest import mock

import pytest
from cluster import reserved_port

from harness import ROOT, wait_for

KEY, SECRET = "made-up-key", "made-up-secret"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class Seaweed(contextlib.ExitStack):
    def __init__(self, path):
        super().__init__()
        search = os.pathsep.join([str(ROOT / ".venv" / "seaweedfs" / "bin"), os.environ["PATH"]])
        if (program := shutil.which("weed", path=search)) is None:
            pytest.skip("needs SeaweedFS, which `make test` installs if it finds micromamba")
        path.mkdir()
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {
            "name": "test",
            "credentials": credentials,
            "actions": ["Admin", "Read", "List", "Write"],
        }
        (path / "s3.json").write_text(json.dumps({"identities": [user]}))
        ports = {name: self.enter_context(reserved_port()) for name in _PORTS}
        self._command = [
            *(program, "server", f"-dir={path}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"),
            *(f"-s3.config={path}/s3.json", *(f"-{name}={port}" for name, port in ports.items())),
        ]
        self._path, self.url = path, f"http://127.0.0.1:{ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.enter_context(mock.patch.dict(os.environ, self.env))
        self.callback(self.kill)
        self.process = None

    def start(self):
        import s3fs

        def is_up():
            assert self.process.poll() is None, (self._path / "log").read_text()
            with contextlib.suppress(Exception):
                self.fs.makedirs("bucket", exist_ok=True)
                self.fs.pipe_file("bucket/probe", b"up")
                return self.fs.cat_file("bucket/probe") == b"up"

        with open(self._path / "log", "a") as log:
            self.process = subprocess.Popen(self._command, cwd=self._path, stdout=log, stderr=log)
        self.fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        wait_for(is_up)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
