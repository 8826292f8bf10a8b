"""From botocore's failures to one line each. No line quotes text that could hold a credential."""

import re

import urllib3.exceptions
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from agentstated.errors import MissingObjectError, StoreError, StoreUnavailableError


class NotS3Error(Exception):
    """A server said that all was well, but not in S3's words."""


class CredentialsError(StoreError):
    """Other credentials might succeed."""


# botocore raises ValueError for a malformed endpoint or credential_process output, OSError for a
# credential_process that cannot start, and RuntimeError for credentials that are expired when refreshed.
FAILURES = (
    boto.BotoCoreError,
    boto.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    NotS3Error,
    OSError,
    RuntimeError,
    ValueError,
)

_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_WRONG = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId", "InvalidSecurity"}
_PASSING = {"SlowDown", "RequestTimeout", "InternalError", "OperationAborted", "BadDigest", "IncompleteBody"}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "PermanentRedirect", "InvalidRegion"}
_HOW_TO_SIGN_IN = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"

_Verdict = tuple[type[StoreError], str]


def explain(failure: Exception, action: str, url: str, endpoint: str, key: str | None) -> StoreError:
    if isinstance(failure, boto.ClientError):
        kind, cause = _refusal(failure, endpoint)
    else:
        kind, cause = _breakdown(failure, endpoint)
    if kind is MissingObjectError and key is not None:
        return MissingObjectError(f"the store {url} has no object {key!r}")
    return kind(f"cannot {action} the store {url}: {cause}")


def _refusal(failure: boto.ClientError, endpoint: str) -> _Verdict:
    status = failure.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    details = failure.response.get("Error", {})
    code = _plain(details.get("Code") or str(status))
    if code == "NoSuchKey":
        return MissingObjectError, "an object is missing"
    if code == "NoSuchBucket":
        return StoreError, f"the bucket does not exist at {endpoint}; create it, or correct the store's URL"
    if code == "InvalidObjectState":
        return StoreError, (
            "an object is in an archive storage class such as Glacier; restore it in S3, "
            "and keep the store out of lifecycle rules that archive"
        )
    if code in _EXPIRED:
        return CredentialsError, f"the credentials have expired ({code}); renew them"
    if code in _WRONG or status == 401:
        return CredentialsError, f"{endpoint} rejected the credentials ({code}); {_HOW_TO_SIGN_IN}"
    if code == "RequestTimeTooSkewed":
        return StoreError, f"this host's clock is too far from that of {endpoint}; set the clock"
    if code in _WRONG_REGION:
        return StoreError, f"the bucket is in another region ({code}); set s3.region or AWS_DEFAULT_REGION"
    if code == "AccessDenied" or status == 403:
        return CredentialsError, f"access is denied ({code}); check the credentials and the bucket's policy"
    if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
        return (
            StoreUnavailableError,
            f"{endpoint} is busy or failing ({code}, HTTP {status}); try again later",
        )
    message = _plain(details.get("Message") or "no reason given")
    return StoreError, f"{endpoint} refused ({code}: {message}); check the endpoint and the s3 settings"


def _breakdown(failure: Exception, endpoint: str) -> _Verdict:
    match failure:
        case boto.NoCredentialsError() | boto.PartialCredentialsError():
            return CredentialsError, f"no complete credentials were found; {_HOW_TO_SIGN_IN}"
        case boto.CredentialRetrievalError() | boto.SSOError() | boto.TokenRetrievalError() | RuntimeError():
            return CredentialsError, "the source of the credentials failed; sign in again, or repair it"
        case boto.ProfileNotFound() | boto.ConfigParseError() | boto.InvalidConfigError():
            return CredentialsError, f"{_plain(str(failure))}; check the AWS configuration"
        case boto.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(failure):
            return StoreError, f"the certificate of {endpoint} is not trusted; check it, or set AWS_CA_BUNDLE"
        case boto.SSLError():
            return StoreUnavailableError, f"TLS with {endpoint} failed; check that it serves https"
        case boto.ReadTimeoutError():
            return StoreUnavailableError, f"{endpoint} did not answer in time; try again later"
        case boto.ConnectionError():
            return StoreUnavailableError, f"{endpoint} is unreachable; check the endpoint and the network"
        case boto.HTTPClientError() | boto.IncompleteReadError() | urllib3.exceptions.HTTPError():
            return StoreUnavailableError, f"the connection to {endpoint} broke; try again later"
        case NotS3Error() | ResponseParserError():
            return StoreUnavailableError, f"the answer from {endpoint} is not S3's; check the endpoint"
        case boto.BotoCoreError():
            return StoreError, f"{_plain(str(failure))}; check the store's URL and the s3 settings"
        case _:
            return CredentialsError, (
                f"the AWS configuration is unusable ({type(failure).__name__}); "
                "check AWS_ENDPOINT_URL and any credential_process"
            )


def _plain(text: str) -> str:
    """One short printable line, without the password of any URL in it."""
    return re.sub(r"[^ -~]+", " ", re.sub(r"//[^/\s]*@", "//", text))[:200].strip(" .")
