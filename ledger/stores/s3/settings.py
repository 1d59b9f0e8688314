"""S3's endpoint, region and credentials, from the environment and from ~/.aws."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from prefix_ledger.core.errors import StoreUnreachable, UsageError

if TYPE_CHECKING:
    from obstore.store import S3Credential


def s3_settings(environment: Mapping[str, str]) -> dict[str, Any]:
    """What obstore does not take from the environment by itself."""
    endpoints = (environment.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    endpoint = next(filter(None, endpoints), None)
    profile, provider = _aws_profile(environment)
    # Always passed on: obstore 0.8 does not know AWS_ENDPOINT_URL_S3, and would send the payloads to AWS instead.
    endpoint = endpoint or profile.get("endpoint_url")
    config = {"endpoint": endpoint} if endpoint else {}
    if "region" in profile and not (environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION")):
        config["region"] = profile["region"]
    if endpoint and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", endpoint):
        raise UsageError("The S3 endpoint must be a URL such as https://host:port, without credentials")
    options = {
        "allow_http": bool(endpoint and endpoint.startswith("http://")),
        "timeout": environment.get("AWS_TIMEOUT", "120s"),  # obstore's 30 s is short for a full pack on a busy link.
    }
    return {"config": config, "client_options": options, "credential_provider": provider}


def _aws_profile(environment: Mapping[str, str]) -> tuple[Mapping[str, str], Callable[[], S3Credential] | None]:
    """The settings and credentials in ~/.aws, which only boto3's own library reads as every AWS tool does."""
    has_keys = bool(environment.get("AWS_ACCESS_KEY_ID")) or environment.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
    try:
        from botocore import exceptions, session  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        if environment.get("AWS_PROFILE") and not has_keys:  # Going on would use the machine's role instead.
            raise UsageError("AWS_PROFILE is set, and reading a profile needs boto3: pip install boto3") from None
        return {}, None
    try:
        aws = session.get_session()
        profile = aws.get_scoped_config()
        if has_keys:
            return profile, None
        credentials = aws.get_credentials()
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise UsageError(f"The AWS profile could not be used ({type(error).__name__})") from None
    if credentials is None:
        raise StoreUnreachable("No AWS credentials were found: set AWS_ACCESS_KEY_ID or AWS_PROFILE")

    def provide() -> S3Credential:
        # botocore renews credentials 10 minutes or more before they lapse, so these outlive the time given here.
        key, secret, token = credentials.get_frozen_credentials()[:3]
        expiry = datetime.now(UTC) + timedelta(minutes=9)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    return profile, provide
