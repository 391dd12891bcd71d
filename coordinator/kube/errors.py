"""Turns the API server's refusals into errors that name the cause and the remedy."""

import re

from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError, TransientError, describe
from coordinator.core.http_failures import ConnectionHints, explain_connection, explain_page
from coordinator.kube.documents import Document, Reply


class ConflictError(TransientError):
    """The object exists already, or has changed since it was read."""


class InvalidError(PermanentError):
    """The API server will never accept this object."""

    causes: tuple[tuple[str, str], ...] = ()  # Each field that it refuses, with its message.


class ApiUnreachableError(TransientError):
    """The API server does not answer."""


_KUBECONFIG = ConnectionHints(
    server="the API server",
    address="the server in kubeconfig",
    ca="certificate-authority in kubeconfig",
    proxy="proxy-url in kubeconfig",
    use_plain="check the port of the server in kubeconfig",
    use_tls="start the server in kubeconfig with https://",
)
_POD = ConnectionHints(
    server="the API server",
    address="KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT",
    ca="the API server's or controller manager's --root-ca-file",
    proxy="proxy-url in a kubeconfig",
    use_plain="check KUBERNETES_SERVICE_PORT",
    use_tls="check KUBERNETES_SERVICE_PORT",
)
_KINDS: dict[int, type[CoordinatorError]] = {
    400: InvalidError,
    401: PermanentError,
    403: PermanentError,
    404: NotFoundError,
    409: ConflictError,
    413: InvalidError,
    422: InvalidError,
}
# RBAC, admission and quotas all answer 403 Forbidden. Only the message tells them apart.
_BY_MESSAGE = [
    (re.compile(pattern), remedy)
    for pattern, remedy in [
        (r'admission webhook ".*" denied', "exempt this request in that webhook's policy"),
        (r"ValidatingAdmissionPolicy '", "exempt this request in that admission policy or its binding"),
        (r"failed calling webhook", "bring that webhook's service back, or exempt this request from it"),
        (r"(exceeded|failed) quota|status unknown for quota", "raise or correct that ResourceQuota"),
        (r"because it is being terminated", "wait until the namespace is gone, and create it again"),
        (
            r'User "system:anonymous"',
            "no credentials arrived, so check the user in kubeconfig, and any proxy",
        ),
        (r"database space exceeded", "run 'coordinator defrag', or make room and run 'etcdctl alarm disarm'"),
        (r"request is too large|larger than max", "make the object smaller, or raise etcd's request limit"),
        (r"etcdserver: ", "check etcd's health and quorum"),
    ]
]
_BY_STATUS = {403: "grant that permission", 413: "make the object smaller"}
_OVERLOADED = "the API server is overloaded or still starting, so try again later"


def refusal(step: str, reply: Reply, document: Document, *, in_pod: bool) -> CoordinatorError:
    """Build the error for an answer that is not the expected object. `document` is its JSON, or empty."""
    status = reply.status
    is_page = "html" in reply.headers.get("Content-Type", "")
    if status == 429 and not is_page:  # The API server's own can be plain text.
        return TransientError(f"{step}: too many requests (HTTP 429)", _OVERLOADED)
    if document.get("kind") != "Status":
        # For a group that it does not serve, the API server's own 404 is plain text.
        if status == 404 and not is_page:
            return NotFoundError(f"{step}: not found")
        page = explain_page(status, reply.content, _POD if in_pod else _KUBECONFIG)
        # Never InvalidError or NotFoundError: a proxy's answer says nothing about the object.
        page_error = PermanentError if status in (401, 403) else TransientError
        return _marked(page_error(f"{step}: {page.cause}", page.remedy), page.cause)
    message = " ".join(str(document.get("message") or document.get("reason") or "").split())
    kind = _KINDS.get(status, TransientError)
    cause = f"{step}: {message[:500]}" + (f" (HTTP {status})" if kind is TransientError else "")
    remedy = next((remedy for pattern, remedy in _BY_MESSAGE if pattern.search(message)), None)
    if status == 401:
        cause += " (HTTP 401: the credentials have expired, were revoked, or are another cluster's)"
        remedy = "restart the pod to renew its token" if in_pod else "renew the credentials in kubeconfig"
    remedy = remedy or _BY_STATUS.get(status) or ("check the API server's log" if status >= 500 else "")
    error = kind(cause, remedy)
    if isinstance(error, InvalidError):
        causes = (document.get("details") or {}).get("causes") or []
        error.causes = tuple((one["field"], one.get("message", "")) for one in causes if one.get("field"))
    return _marked(error, message)


def _marked(error: CoordinatorError, answer: str) -> CoordinatorError:
    """Set `error.may_quote_request` if validation or an admission controller refused the request.

    Their messages may repeat the submitted object, so callers must not print them for a Secret. An admission
    controller can use any HTTP status, so it is recognized by the word "denied" in `answer`.
    """
    error.may_quote_request = isinstance(error, InvalidError) or "denied" in answer
    return error


def unreachable(step: str, error: BaseException, *, in_pod: bool) -> ApiUnreachableError:
    """Build the error for a request that got no answer."""
    if known := explain_connection(error, _POD if in_pod else _KUBECONFIG):
        return ApiUnreachableError(f"{step}: {known.cause}", known.remedy)
    return ApiUnreachableError(
        f"{step}: {without_passwords(describe(error))}", "check that the API server runs"
    )


def without_passwords(text: str) -> str:
    """Hide the user and password in the URLs of a text, such as a proxy's."""
    return re.sub(r"[^/\s]*@", "***@", text)
