"""The child process that hands one message to Apprise. `receivers.py` starts it.

It reads one JSON request on stdin, and prints one JSON answer that holds nothing of the URL. Its stderr is
discarded, since Apprise and the libraries below it log URLs. It imports no other module of ours, so that
it starts quickly.
"""

import json
import os
import signal
import ssl
import sys
from typing import Any

import apprise
import requests


def deliver(url: str, message: dict[str, str] | None) -> dict[str, object]:
    """Send the message, or without one only parse the URL. Return the `result`, and any HTTP `status`."""
    asset = apprise.AppriseAsset(app_id="etcd-snapshot-coordinator", async_mode=False, interpret_emojis=False)
    receiver = apprise.Apprise(asset=asset)
    if not receiver.add(url):
        return {"result": "invalid"}
    if message is None:
        return {"result": "ok"}
    failure = _watch_requests()
    sent = receiver.notify(
        title=message["title"],
        body=message["body"],
        notify_type=message["kind"],
        body_format=apprise.NotifyFormat.TEXT,  # So that Apprise escapes it for HTML and Markdown.
    )
    return {"result": "ok"} if sent else failure


def _watch_requests() -> dict[str, object]:
    """Return a dict that will say how the last HTTP request failed. Apprise tells that only in its log."""
    failure: dict[str, object] = {"result": "failed"}
    send = requests.Session.send

    def watched(session: requests.Session, request: requests.PreparedRequest, **options: Any) -> Any:
        try:
            response = send(session, request, **options)
        except requests.exceptions.SSLError:
            failure["result"] = "tls"
            raise
        except requests.Timeout:
            failure["result"] = "timeout"
            raise
        except requests.ConnectionError:
            failure["result"] = "unreachable"
            raise
        failure["status"] = 0 if response.ok else response.status_code
        return response

    requests.Session.send = watched  # type: ignore[method-assign,assignment]
    return failure


def main() -> None:
    request = json.loads(sys.stdin.readline())
    signal.alarm(request["seconds"])  # Ends this process even if its parent was killed.
    if authorities := ssl.get_default_verify_paths().cafile:  # As for the heartbeat, not those of certifi.
        os.environ.setdefault("REQUESTS_CA_BUNDLE", authorities)
    answers, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(deliver(request["url"], request["message"])), file=answers, flush=True)
    os._exit(0)  # Apprise's threads may still wait for a receiver.


if __name__ == "__main__":
    main()
