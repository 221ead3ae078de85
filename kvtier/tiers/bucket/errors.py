"""How a bucket fails. Messages carry error codes, never a server's text, which may echo a key."""

import re

from botocore import exceptions

from kvtier.tiers.base import TierError

STALE_KEYS = {
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"),
    *("SignatureDoesNotMatch", "NoCredentialsError", "PartialCredentialsError"),
}
"""The codes that new keys would mend."""

LOCKED = (
    "the bucket has a default retention of Object Lock, so no conversation could be deleted from "
    "it; remove the default retention, or use another bucket"
)
_CREDENTIALS = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the daemon a role"
_RIGHTS = (
    "the key in AWS_ACCESS_KEY_ID, or the role, needs "
    "s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject there"
)
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist; create it, or correct s3",
    "InvalidBucketName": "that is not a bucket's name; correct s3",
    "InvalidAccessKeyId": "the access key is unknown; correct AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "the secret key is wrong; correct AWS_SECRET_ACCESS_KEY",
    "ExpiredToken": "the session has expired; renew AWS_SESSION_TOKEN",
    "ExpiredCredentials": "the temporary keys have expired, and their source has no newer ones",
    "CredentialRetrievalError": "the source of the keys, such as a credential_process, fails",
    "ObjectLock": LOCKED,
    "InvalidToken": "the session token is wrong; correct AWS_SESSION_TOKEN",
    "AccessDenied": _RIGHTS,
    "403": _RIGHTS,  # The answer to a HEAD has no body to hold a code.
    "RequestTimeTooSkewed": "this machine's clock is wrong; set it",
    "NoCredentialsError": _CREDENTIALS,
    "PartialCredentialsError": _CREDENTIALS,
    "SSLError": "check s3_endpoint, and AWS_CA_BUNDLE for a private certificate",
}
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "ConditionalRequestConflict", "BadDigest"}
_PERMANENT = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError)


class BucketError(TierError):
    """The bucket refused a call or did not answer it. A write may still have happened."""

    def __init__(
        self, message: str, code: str = "", status: int = 0, is_transient: bool = True
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        """The HTTP status, or 0 where there was no answer."""
        self.is_transient = is_transient
        """Whether the same call may work in a moment."""

    @property
    def remedy(self) -> str:
        """What to change, where the code tells it."""
        return _ADVICE.get(self.code, "")

    @property
    def advice(self) -> str:
        return self.remedy or ("check s3, s3_endpoint and AWS_DEFAULT_REGION")


class ObjectMissing(BucketError):
    """The bucket answered that it has no such object."""


class PreconditionFailed(BucketError):
    """A conditional write lost, and changed nothing."""


def plain_code(code: object) -> str:
    return code if isinstance(code, str) and re.fullmatch(r"[\w.]{1,48}", code) else "Unknown"


def translate(error: Exception, what: str) -> BucketError:
    if not isinstance(error, exceptions.ClientError):
        is_expired = isinstance(error, RuntimeError) and "still expired" in str(error)
        code = "ExpiredCredentials" if is_expired else type(error).__name__
        return BucketError(
            f"{what} failed: {code}", code, is_transient=not isinstance(error, _PERMANENT)
        )
    code = plain_code(error.response.get("Error", {}).get("Code"))
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    kind = BucketError
    if status == 400 and "object lock" in str(error).lower():
        code = "ObjectLock"  # AWS says InvalidRequest, of an upload without a checksum.
    elif status == 412:
        kind = PreconditionFailed
    elif status == 404 and code in ("NoSuchKey", "NoSuchVersion", "NotFound", "404"):
        kind = ObjectMissing
    is_transient = (
        (status >= 500 and status != 501) or status in (408, 429) or code in _TRANSIENT_CODES
    )
    return kind(f"{what} failed: {code} (HTTP {status})", code, status, is_transient)
