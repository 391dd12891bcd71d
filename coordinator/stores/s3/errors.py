"""Turns whatever a request raised into an error that names the step, the cause and the remedy."""

import re
import ssl

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from coordinator.config.s3 import S3Options
from coordinator.model.errors import (
    CoordinatorError,
    NotFoundError,
    PermanentError,
    TransientError,
    describe,
)
from coordinator.stores.s3.transport import HangUpError, StalledError


class DeniedError(PermanentError):
    """403. Without list rights S3 also says this of an absent object, so it proves nothing."""


class BadKeysError(PermanentError):
    """The credentials themselves were refused."""


class ExistsError(PermanentError):
    """A condition did not hold."""


class UnsupportedError(PermanentError):
    """The store lacks a feature that the request used."""


class NeedsMd5Error(PermanentError):
    """Buckets with Object Lock take no body without Content-MD5."""


class ArchivedError(PermanentError):
    """The object is in a storage class that cannot be read at once."""


class UploadGoneError(PermanentError):
    """The multipart upload was completed or aborted."""


_RIGHTS = {
    "ListObjectsV2": "s3:ListBucket",
    "HeadObject": "s3:GetObject and s3:ListBucket",
    "GetObject": "s3:GetObject and s3:ListBucket",
    "DeleteObject": "s3:DeleteObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
}
_KEYS = "check etcd-s3-access-key, etcd-s3-secret-key and etcd-s3-session-token"
_ENDPOINT = "check etcd-s3-endpoint, etcd-s3-insecure and etcd-s3-bucket-lookup-type"
_REGION = "set etcd-s3-region and etcd-s3-endpoint to those of the bucket"
_LATER = "check the S3 server and the network, then try again"
_NETWORK = "check that S3 is up, and etcd-s3-endpoint, etcd-s3-insecure and etcd-s3-proxy"

_Verdict = tuple[type[CoordinatorError], str]
_CODES: dict[str, _Verdict] = {
    code: (kind, remedy)
    for codes, kind, remedy in [
        ("NoSuchBucket InvalidBucketName", PermanentError, "create the bucket or correct etcd-s3-bucket"),
        ("NoSuchUpload", UploadGoneError, "something else aborted the upload, so save again"),
        ("InvalidAccessKeyId SignatureDoesNotMatch ExpiredToken InvalidToken", BadKeysError, _KEYS),
        ("InvalidTokenId InvalidClientTokenId TokenRefreshRequired", BadKeysError, _KEYS),
        ("RequestTimeTooSkewed", PermanentError, "set this machine's clock right"),
        ("AuthorizationHeaderMalformed InvalidRegion InvalidRegionName", PermanentError, _REGION),
        ("PermanentRedirect IllegalLocationConstraintException", PermanentError, _REGION),
        ("InvalidObjectState", ArchivedError, "restore the object from its archive storage class first"),
        (
            "XMinioStorageFull XMinioAdminBucketQuotaExceeded QuotaExceeded",
            PermanentError,
            "free space in S3",
        ),
        ("SlowDown RequestTimeout ConditionalRequestConflict OperationAborted", TransientError, _LATER),
        ("InternalError IncompleteBody BadDigest XAmzContentSHA256Mismatch", TransientError, _LATER),
    ]
    for code in codes.split()
}


def translate(error: Exception, operation: str, location: str, options: S3Options) -> CoordinatorError:
    if isinstance(error, CoordinatorError):
        return error
    if isinstance(error, boto.ClientError):
        cause, (kind, remedy) = _answered(error, operation)
    else:
        cause, (kind, remedy) = _unanswered(error)
    cause = _without_secrets(cause, options)[:400].rstrip(".")
    return kind(f"S3 {operation} of {location} at {options.place.endpoint} failed: {cause}; {remedy}")


def _answered(error: boto.ClientError, operation: str) -> tuple[str, _Verdict]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    details = error.response.get("Error", {})
    code, message = str(details.get("Code") or status), " ".join(str(details.get("Message") or "").split())
    cause = (
        f"HTTP {status}" + ("" if code == str(status) else f" {code}") + (f": {message}" if message else "")
    )
    if error.operation_name != operation:  # The credential chain's own request.
        kind = TransientError if status >= 500 else PermanentError
        return f"{error.operation_name}: {cause}", (kind, "check the AWS role or profile")
    if code in _CODES:
        return cause, _CODES[code]
    # A 404 without S3's error document may be a proxy's. Only the answer to a HEAD never has one.
    absent = operation == "HeadObject" or (operation in ("GetObject", "DeleteObject") and code != str(status))
    if code == "NoSuchKey" or (status == 404 and absent):
        return cause, (NotFoundError, "'coordinator ls' shows what exists")
    if status == 412:
        return cause, (ExistsError, "another writer changed the object, so try again")
    if status == 501 or code == "NotImplemented":
        return cause, (UnsupportedError, "use a store that supports this S3 request")
    if status == 400 and "md5" in cause.lower():
        return cause, (NeedsMd5Error, "check the bucket's Object Lock settings")
    if status in (401, 403):
        right = _RIGHTS.get(operation, "s3:PutObject")
        return cause, (DeniedError, f"check the keys, and that the bucket's policy allows {right}")
    if status == 407:
        return cause, (PermanentError, "check the user and password in etcd-s3-proxy")
    if status >= 500 or status in (408, 429):
        return cause, (TransientError, _LATER)
    return cause, (PermanentError, _REGION if 300 <= status < 400 else _ENDPOINT)


def _unanswered(error: Exception) -> tuple[str, _Verdict]:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            reason = getattr(error.certificate_error, "verify_message", "") or describe(error)
            remedy = "give its authority in etcd-s3-endpoint-ca, or set etcd-s3-skip-ssl-verify"
            return f"the certificate is not trusted: {reason}", (PermanentError, remedy)
        case aiohttp.ClientConnectorError() if isinstance(error.os_error, ssl.SSLError):
            remedy = "if the server speaks plain HTTP, set etcd-s3-insecure"
            return f"TLS failed: {describe(error.os_error)}", (PermanentError, remedy)
        case aiohttp.ClientHttpProxyError():
            kind = TransientError if error.status >= 500 else PermanentError
            return f"the proxy answered HTTP {error.status}", (kind, "check etcd-s3-proxy and its password")
        case aiohttp.ClientConnectorError():
            refused = isinstance(error.os_error, ConnectionRefusedError)
            reason = "connection refused" if refused else describe(error.os_error)
            proxy = "the proxy " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
            return f"cannot reach {proxy}{error.host}:{error.port}: {reason}", (TransientError, _NETWORK)
        case StalledError():
            return str(error), (TransientError, _LATER)
        case TimeoutError():
            return "timed out", (TransientError, _NETWORK)
        case HangUpError() | aiohttp.ClientError() | OSError() | boto.ConnectionError():
            return describe(error), (TransientError, _NETWORK)
        case boto.HTTPClientError() | boto.IncompleteReadError():
            return describe(error), (TransientError, _NETWORK)
        case boto.NoCredentialsError():
            remedy = "set etcd-s3-access-key and etcd-s3-secret-key, or provide an AWS profile or role"
            return "found no credentials", (PermanentError, remedy)
        case boto.CredentialRetrievalError():  # Its text can hold whatever a credential process printed.
            source = error.kwargs.get("provider", "the AWS chain")
            return f"got no credentials from {source}", (TransientError, "check that source of credentials")
        case ResponseParserError():
            return "the answer is not S3's", (PermanentError, _ENDPOINT)
    return describe(error), (PermanentError, "check the etcd-s3 settings and the AWS configuration")


def _without_secrets(text: str, options: S3Options) -> str:
    for secret in (options.session_token, options.secret_key, options.access_key):
        if secret.strip():
            text = text.replace(secret.strip(), "***")
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)
