"""A real S3 server on loopback, which a test can kill and start again."""

import json
import os
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import botocore.session

from tests.support.processes import free_ports, spawn, wait_until
from tests.support.tools import tool

BUCKET = "ledger"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Seaweed:
    """`with Seaweed(folder) as server:`, then `server.use(monkeypatch)` or `spawn(..., env=server.env)`."""

    url = f"s3://{BUCKET}"

    def __init__(self, folder):
        self.folder = Path(folder)
        self.keys = {name: (name, secrets.token_hex(16)) for name in ("admin", "reader")}
        self._ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._running = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def env(self):
        """Explicit settings, so that no client looks for a cloud. None removes a variable."""
        inherited = [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]
        return {
            **dict.fromkeys(inherited),
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.keys["admin"][0],
            "AWS_SECRET_ACCESS_KEY": self.keys["admin"][1],
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def use(self, monkeypatch):
        for name, value in self.env.items():
            if value is None:
                monkeypatch.delenv(name)
            else:
                monkeypatch.setenv(name, value)

    def client(self):
        """boto3, for looking at the bucket other than through the product."""
        session = botocore.session.Session({"profile": (None, None, None, None)})
        session.set_config_variable("config_file", os.devnull)
        session.set_config_variable("credentials_file", os.devnull)
        config = botocore.config.Config(retries={"max_attempts": 0}, proxies={}, read_timeout=20)
        session = boto3.Session(*self.keys["admin"], region_name="us-east-1", botocore_session=session)
        return session.client("s3", endpoint_url=self.endpoint, config=config)

    def start(self):
        """Returns once the bucket takes a write. Ports and data stay the same across restarts.

        SeaweedFS may hold writes back for its first 15 s, so a restart takes about that long.
        """
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            log = stack.enter_context((self.folder / "weed.log").open("a"))
            stack.callback(self._remove_sockets)
            env = {**self.env, "WEED_MASTER_VOLUME_GROWTH_COPY_1": 1}  # One volume at a time is enough.
            process = stack.enter_context(spawn(*self._command(), env=env, cwd=self.folder, stdout=log, stderr=log))
            client = self.client()
            wait_until(lambda: self._takes_writes(process, client), interval=0.2)
            self._running = stack.pop_all()

    def kill(self):
        """SIGKILL."""
        self._running.close()

    def restart(self):
        self.kill()
        self.start()

    @contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    def _remove_sockets(self):
        for part in ("master", "volume", "filer", "s3"):
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def _command(self):
        actions = {"admin": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions[name]}
            for name, (key, secret) in self.keys.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        options = {
            **self._ports,
            "dir": "data",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # A lone master need not wait for an election.
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 64,
            "volume.minFreeSpace": "16MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        return [tool("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]

    def _takes_writes(self, process, client):
        if process.poll() is not None:
            raise RuntimeError(f"weed exited:\n{(self.folder / 'weed.log').read_text()[-3000:]}")
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready" * 1000)
            client.delete_object(Bucket=BUCKET, Key="ready")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False
        return True
