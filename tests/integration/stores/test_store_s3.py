"""The S3 store, against SeaweedFS."""

import http.client
import http.server
import ssl
import sys
import threading
import traceback
import uuid

import pytest

from prefix_ledger.core.errors import StoreUnreachable, UsageError
from prefix_ledger.stores.base import Range
from prefix_ledger.stores.contract import StoreContract
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder
from prefix_ledger.stores.s3.settings import s3_settings
from tests.support.processes import ROOT, run

pytestmark = pytest.mark.peers
WRITER = Writer(1, "w0", 1)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    from tests.support.services.seaweed import Seaweed

    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture(autouse=True)
def _settings(seaweed, monkeypatch):
    seaweed.use(monkeypatch)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def claimed(url, name):
    folder = RunFolder(open_store(url, name))
    folder.claim("uid", may_mark=True, must_hold_data=False)
    return folder


class Relay(http.server.BaseHTTPRequestHandler):
    """Passes requests to SeaweedFS and notes them. `tamper` may answer in its place, or lose its answer."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.headers.get("Range")))
        verdict = self.server.tamper(self.command, self.path.encode() + body)
        if isinstance(verdict, tuple):
            status, data, *headers = *verdict, ("Content-Length", str(len(verdict[1])))
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            status, data, headers = answer.status, answer.read(), answer.getheaders()
            upstream.close()
        if verdict != "lose":
            self.send_response_only(status)
            for header in headers:
                if header[0].lower() != "transfer-encoding":
                    self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


@pytest.fixture
def relay(seaweed, monkeypatch, _settings):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.upstream, server.requests, server.tamper = seaweed.port, [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


class TestS3(StoreContract):
    @pytest.fixture
    def store_location(self, seaweed):
        return f"{seaweed.url}/some/prefix"


def test_other_clients_see_the_same_names(seaweed, name):
    folder, client = claimed(f"{seaweed.url}/pré fix", name), seaweed.client()
    (key,) = folder.write("chunk", WRITER, [b"ours"])
    client.put_object(Bucket="ledger", Key=f"pré fix/{name}/é #1%/x", Body=b"theirs")
    assert folder.read(["é #1%/x"]) == {"é #1%/x": b"theirs"}
    listed = {found["Key"] for found in client.list_objects_v2(Bucket="ledger", Prefix="pré fix/")["Contents"]}
    assert listed == {f"pré fix/{name}/{path}" for path in (".run", f".packs/{key[:-2]}", "é #1%/x")}


def test_no_name_leads_out_of_the_folder(seaweed, name):
    neighbour, store = open_store(seaweed.url, f"{name}-2"), open_store(seaweed.url, name)
    neighbour.put("a", b"theirs")
    escape = f"../{name}-2/a"
    assert not isinstance(store.read([Range(escape)])[0], bytes)
    assert list(store.delete([escape])) == [escape]
    assert neighbour.sizes(["a"]) == {"a": 6}


def test_a_put_whose_answer_is_lost_succeeds_once(seaweed, relay, name):
    folder = claimed(seaweed.url, name)
    verdicts = iter(["lose"])
    relay.tamper = lambda method, _: next(verdicts, None) if method == "PUT" else None
    relay.requests.clear()
    keys = folder.write("chunk", WRITER, [b"one"])
    assert [method for method, _ in relay.requests].count("PUT") == 2
    assert folder.read(keys) == {keys[0]: b"one"}
    assert len(list(folder.objects())) == 1


def test_throttling_is_retried(seaweed, relay, name):
    verdicts = iter([(503, b"<Error><Code>SlowDown</Code></Error>")] * 2)
    relay.tamper = lambda *_: next(verdicts, None)
    assert open_store(seaweed.url, name).put("a", b"x")
    assert len(relay.requests) == 3


def test_a_thousand_members_take_two_requests(seaweed, relay, name):
    folder = claimed(seaweed.url, name)
    keys = folder.write("chunk", WRITER, [b"x" * 3000] * 1000)
    relay.requests.clear()
    assert set(folder.read(keys[::2]).values()) == {b"x" * 3000}
    assert [(method, bool(ranged)) for method, ranged in relay.requests] == [("GET", True)] * 2


def test_a_key_that_will_not_delete_holds_up_no_other(seaweed, relay, name):
    store = open_store(seaweed.url, name)
    for key in ("a", "locked", "z"):
        store.put(key, b"x")
    error = f"<Error><Key>{name}/locked</Key><Code>AccessDenied</Code><Message/></Error>"
    refusals = {"POST": (200, f"<DeleteResult>{error}</DeleteResult>".encode()), "DELETE": (403, error.encode())}
    relay.tamper = lambda method, request: refusals.get(method) if b"locked" in request else None
    ((kept, reason),) = store.delete(["a", "locked", "z"]).items()
    assert (kept, reason.split()[-1]) == ("locked", "AccessDenied")
    assert [entry.name for entry in store.list()] == ["locked"]


def test_an_error_does_not_repeat_what_the_server_echoes(seaweed, relay, name):
    echo = b"<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>CANARY</CanonicalRequest></Error>"
    relay.tamper = lambda *_: (403, echo)
    with pytest.raises(StoreUnreachable, match="403 SignatureDoesNotMatch") as caught:
        open_store(seaweed.url, name).read([Range("a")])
    assert "CANARY" not in "".join(traceback.format_exception(caught.value))


def test_read_only_keys_read_and_change_nothing(seaweed, monkeypatch, name):
    keys = claimed(seaweed.url, name).write("chunk", WRITER, [b"one"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", seaweed.keys["reader"][0])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", seaweed.keys["reader"][1])
    folder = claimed(seaweed.url, name)
    with pytest.raises(StoreUnreachable, match="403"):
        folder.write("chunk", WRITER, [b"two"])
    assert list(folder.delete_packs([keys[0][:-2]])) == [keys[0][:-2]]
    assert folder.read(keys) == {keys[0]: b"one"}


def test_a_missing_bucket_is_not_a_missing_payload(name):
    with pytest.raises(StoreUnreachable, match="NoSuchBucket"):
        open_store("s3://no-such-bucket", name).read([Range("a")])


@pytest.fixture
def profile(seaweed, monkeypatch, tmp_path, _settings):
    """Puts the keys and these lines in a profile, in place of the environment, and gives what obstore will be told."""

    def use(lines):
        key, secret = seaweed.keys["admin"]
        (tmp_path / "config").write_text(f"[profile lab]\n{lines}\n")
        (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
        for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
            monkeypatch.delenv(variable)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        monkeypatch.setenv("AWS_PROFILE", "lab")
        return s3_settings("ledger")

    return use


@pytest.mark.parametrize("lines", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"])
def test_a_profile_gives_keys_and_endpoint(seaweed, profile, monkeypatch, name, lines):
    # The settings are looked at before they are used, so that a slip here cannot send a request to AWS.
    settings = profile(lines.format(seaweed.endpoint))
    assert settings["config"]["endpoint"] == seaweed.endpoint
    assert settings["credential_provider"]()["access_key_id"] == seaweed.keys["admin"][0]
    assert open_store(seaweed.url, name).put("a", b"x")

    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(UsageError, match="ProfileNotFound"):
        s3_settings("ledger")


def test_a_profile_gives_the_region_and_fips(profile):
    config = profile("region = us-west-2\nuse_fips_endpoint = true")["config"]
    assert (config["region"], config["endpoint"]) == ("us-west-2", "https://s3-fips.us-west-2.amazonaws.com")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"])
def test_a_profile_puts_the_bucket_in_the_host_name(relay, profile, monkeypatch, variable):
    """The relay stands in as a proxy, so that the name need not resolve."""
    asked = []
    relay.tamper = lambda _, request: asked.append(request) or (404, b"")
    profile("s3 =\n  addressing_style = virtual")
    monkeypatch.setenv(variable, f"http://localhost:{relay.server_port}")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{relay.server_port}")
    assert s3_settings("ledger")["config"]["endpoint"] == f"http://ledger.localhost:{relay.server_port}"
    assert open_store("s3://ledger", "run").sizes(["a"]) == {}
    assert asked == [f"http://ledger.localhost:{relay.server_port}/run/a".encode()]


def test_a_private_certificate_is_trusted_only_through_the_ca_bundle(seaweed, relay, monkeypatch, tmp_path, name):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext subjectAltName=IP:127.0.0.1"
    leaf = ["-addext", "basicConstraints=CA:FALSE"]
    assert run("openssl", *request.split(), *leaf, "-keyout", key, "-out", certificate).returncode == 0
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    relay.socket = tls.wrap_socket(relay.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{relay.server_port}")
    with pytest.raises(StoreUnreachable, match="certificate"):
        open_store(seaweed.url, name).put("a", b"x")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    assert open_store(seaweed.url, name).put("a", b"x")
    certificate.unlink()
    with pytest.raises(UsageError, match="CA bundle"):
        s3_settings("ledger")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
def test_the_endpoint_is_not_left_for_obstore_to_find(seaweed, monkeypatch, variable):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_ENDPOINT", f"{seaweed.endpoint}/last")
    monkeypatch.setenv(variable, seaweed.endpoint)
    assert s3_settings("ledger")["config"]["endpoint"] == seaweed.endpoint


@pytest.mark.parametrize("endpoint", ["http://me:CANARY@127.0.0.1:9", "CANARY:9000"])
def test_a_malformed_endpoint_is_refused_and_not_repeated(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with pytest.raises(UsageError, match="must be a URL") as caught:
        s3_settings("ledger")
    assert "CANARY" not in "".join(traceback.format_exception(caught.value))


def test_a_bucket_in_another_region_has_that_region_named(seaweed, relay, name):
    relay.tamper = lambda *_: (301, b"", ("x-amz-bucket-region", "eu-west-3"))
    with pytest.raises(StoreUnreachable, match=r"Set AWS_REGION to eu-west-3$"):
        open_store(seaweed.url, name).put("a", b"x")


def test_a_server_without_bulk_delete_has_each_object_deleted_alone(seaweed, relay, name):
    store = open_store(seaweed.url, name)
    for key in "abc":
        store.put(key, b"x")
    relay.tamper = lambda method, _: (405, b"") if method == "POST" else None
    assert store.delete(["a", "b"]) == {}
    assert [entry.name for entry in store.list()] == ["c"]


def test_a_forked_child_gets_an_error_rather_than_a_hang(seaweed, name):
    script = f"""
import os
from prefix_ledger.stores.registry import open_store
store = open_store({seaweed.url!r}, {name!r})
store.put("before", b"x")
if (child := os.fork()) == 0:
    try:
        store.put("child", b"x")
    except ValueError as error:
        store.close()
        os._exit(0 if "spawn" in str(error) else 1)
status = os.waitpid(child, 0)[1]
store.put("parent", b"x")
print(status, *sorted(entry.name for entry in store.list()))
"""
    result = run(sys.executable, "-c", script, timeout=60)
    assert result.stdout == "0 before parent\n", result.stderr


def test_the_example_passes_and_leaves_no_payload(seaweed, name, url):
    result = run(sys.executable, ROOT / "examples/s3_store.py", f"{seaweed.url}/{name}", env={"PREFIX_LEDGER_URL": url})
    assert (result.returncode, result.stderr) == (0, "")
    assert "restored 256 tokens" in result.stdout
    left = [entry.name for entry in open_store(seaweed.url, name).list()]
    assert left
    assert [each for each in left if "/.packs/" in each] == []


def test_packs_outlive_a_killed_server(seaweed, name):
    folder = claimed(seaweed.url, name)
    keys = folder.write("terminal", WRITER, [b"one", b"two"])
    with seaweed.down():
        with pytest.raises(StoreUnreachable, match="refused"):
            folder.read(keys)
        assert list(folder.store.delete(["a", "b"])) == ["a", "b"]
    keys += folder.write("terminal", WRITER, [b"three"])
    assert folder.read(keys) == dict(zip(keys, [b"one", b"two", b"three"], strict=True))
