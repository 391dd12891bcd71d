"""Which certificates the API's client accepts."""

import ssl

import pytest
import trustme
from aiohttp import web

from coordinator.api.client import SHARED_NAME, connect_to_url
from coordinator.core.errors import UnavailableError


@pytest.mark.parametrize(
    ("name", "trust", "accepted"),
    [
        ("127.0.0.1", "api-tls-ca", True),
        (SHARED_NAME, "api-tls-ca", True),
        ("another-service", "api-tls-ca", False),
        (SHARED_NAME, "another CA", False),
        ("127.0.0.1", "system", True),
        (SHARED_NAME, "system", False),
    ],
)
async def test_the_shared_name_counts_only_from_the_given_ca(tmp_path, monkeypatch, name, trust, accepted):
    async def answer(request):
        tokens.append(request.headers["Authorization"])
        return web.json_response({"items": []})

    tokens, authority, ca = [], trustme.CA(), tmp_path / "ca.crt"
    (trustme.CA() if trust == "another CA" else authority).cert_pem.write_to_path(ca)
    if trust == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        url = f"https://127.0.0.1:{runner.addresses[0][1]}"
        async with connect_to_url(url, "token", None if trust == "system" else ca) as client:
            if accepted:
                await client.listing()
            else:
                with pytest.raises(UnavailableError, match="cannot trust"):
                    await client.listing()
    finally:
        await runner.cleanup()
    assert tokens == ["Bearer token"] * accepted
