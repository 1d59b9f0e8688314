"""S3's endpoint, region and credentials. botocore finds them as every AWS tool does, and obstore is then told."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import botocore.config
import botocore.session
from botocore.exceptions import BotoCoreError, ClientError

from prefix_ledger.core.errors import StoreUnreachable, UsageError

if TYPE_CHECKING:
    from obstore.store import S3Credential

_BAD_ENDPOINT = "The S3 endpoint must be a URL such as https://host:port, without credentials"


def s3_settings(bucket: str) -> dict[str, Any]:
    """The arguments of obstore's S3Store."""
    with _profile_errors():
        session = botocore.session.get_session()
        with closing(_client(session)) as client:
            config = _address(bucket, client.meta)
        options = {
            "allow_http": config.get("endpoint", "").startswith("http://"),
            "timeout": os.environ.get("AWS_TIMEOUT", "120s"),  # obstore's 30 s is short for a full pack on a busy link.
        }
        if bundle := session.get_config_variable("ca_bundle"):
            try:
                options["root_certificate"] = Path(bundle).read_bytes()
            except OSError as error:
                raise UsageError(f"The AWS CA bundle {bundle} cannot be read: {error.strerror}") from None
        unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
        provider = None if unsigned or os.environ.get("AWS_ACCESS_KEY_ID") else _credential_provider(session)
    return {"config": config, "client_options": options, "credential_provider": provider}


def bucket_region(bucket: str) -> str | None:
    """S3 tells this to anyone, even in a refusal, in a header that obstore does not pass on."""
    try:
        with closing(_client(botocore.session.get_session())) as client:
            answer = client.head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response
    except BotoCoreError:
        return None
    region = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region", "")
    return region if re.fullmatch(r"[a-z0-9-]{1,40}", region) else None


@contextmanager
def _profile_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise UsageError(f"The AWS profile could not be used ({type(error).__name__})") from None


def _client(session: Any) -> Any:
    """It signs nothing, so making it looks for no credentials. AWS_ENDPOINT is obstore's own variable."""
    is_overridden = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    endpoint = None if is_overridden else os.environ.get("AWS_ENDPOINT") or None
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED, retries={"max_attempts": 0}, connect_timeout=5, read_timeout=5
    )
    try:
        return session.create_client("s3", region, endpoint_url=endpoint, config=config)
    except BotoCoreError:
        raise
    except ValueError:  # Its message repeats the endpoint.
        raise UsageError(_BAD_ENDPOINT) from None


def _address(bucket: str, resolved: Any) -> dict[str, Any]:
    endpoint, config = resolved.endpoint_url, {"region": resolved.region_name}
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", endpoint):
        raise UsageError(_BAD_ENDPOINT)
    # obstore forms AWS's usual address itself, which keeps its own variables, such as AWS_S3_EXPRESS, working.
    is_usual = endpoint in ("https://s3.amazonaws.com", f"https://s3.{resolved.region_name}.amazonaws.com")
    if (resolved.config.s3 or {}).get("addressing_style") == "virtual":
        config["virtual_hosted_style_request"] = True
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
    # Both keys, because obstore prefers the second, and would fill it from the environment.
    return config if is_usual else {**config, "endpoint": endpoint, "aws_endpoint_url_s3": endpoint}


def _credential_provider(session: Any) -> Callable[[], S3Credential]:
    credentials = session.get_credentials()
    if credentials is None:
        raise StoreUnreachable("No AWS credentials were found: set AWS_ACCESS_KEY_ID or AWS_PROFILE")

    def provide() -> S3Credential:
        # botocore renews credentials 10 minutes or more before they lapse, so these outlive the time given here.
        key, secret, token = credentials.get_frozen_credentials()[:3]
        expiry = datetime.now(UTC) + timedelta(minutes=9)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    return provide
