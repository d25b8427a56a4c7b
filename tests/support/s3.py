"""A real S3 server, SeaweedFS, on loopback."""

import json
import secrets
import subprocess
from contextlib import contextmanager

from obstore.store import S3Store

from tests.support import languages, world
from tests.support.waiting import eventually


class S3:
    def __init__(self, address):
        self.env = {
            "AWS_ENDPOINT": f"http://{address}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "skerry",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }

    def put(self, path, content=b""):
        """Returns whether it worked. A path with no slash makes a bucket."""
        login = f"{self.env['AWS_ACCESS_KEY_ID']}:{self.env['AWS_SECRET_ACCESS_KEY']}"
        options = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", login, "--data-binary", "@-")
        argv = (
            "curl",
            "-fs",
            "-m",
            "5",
            "-X",
            "PUT",
            *options,
            f"{self.env['AWS_ENDPOINT']}/{path}",
        )
        unsigned = ("-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD")
        return (
            subprocess.run([*argv, *unsigned], input=content, capture_output=True).returncode == 0
        )

    def keys(self, bucket):
        options = {name.lower(): value for name, value in self.env.items()}
        store = S3Store(bucket, config=options, client_options={"allow_http": True})
        return [each["path"] for each in store.list().collect()]


@contextmanager
def serving(folder, bucket):
    s3 = S3(world.free_address())
    login = {"accessKey": s3.env["AWS_ACCESS_KEY_ID"], "secretKey": s3.env["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "skerry", "credentials": [login], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = {
        "ip": "127.0.0.1",
        "dir": folder,
        "s3.config": folder / "s3.json",
        "s3.port": s3.env["AWS_ENDPOINT"].rpartition(":")[2],
        # Each also names a socket in /tmp, which another world's server would otherwise take over.
        **{
            f"{part}.port.grpc": world.free_address().rpartition(":")[2]
            for part in ("master", "volume", "filer", "s3")
        },
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": "1GiB",
    }
    argv = [languages.seaweedfs(), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(argv, stdout=log, stderr=log, cwd=folder) as server,
    ):
        try:
            eventually(lambda: s3.put(bucket))
            # Someone else's file, which Skerry must leave alone.
            eventually(lambda: s3.put(f"{bucket}/notes.txt", b"not Skerry's"))
            yield s3
        finally:
            server.kill()
