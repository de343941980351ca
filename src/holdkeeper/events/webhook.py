"""Where events go, and how they are signed. The URL and the secret appear in no message and no `repr`."""

import base64
import hmac
import os
import re
import time
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from holdkeeper.errors import InvalidInput
from holdkeeper.events.message import Event

URL_VARIABLE = "HOLDKEEPER_WEBHOOK_URL"
SECRET_VARIABLE = "HOLDKEEPER_WEBHOOK_SECRET"


@dataclass(frozen=True, slots=True)
class Webhook:
    url: str = field(repr=False)
    key: bytes | None = field(repr=False)

    @property
    def address(self) -> str:
        """The URL without its user and password, which go in a header."""
        parts = urlsplit(self.url)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    @property
    def _login(self) -> str:
        """The URL's user and password as Basic authentication has them. Empty if it has none."""
        parts = urlsplit(self.url)
        if parts.username is None:
            return ""
        return _to_base64(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))

    def headers(self, event: Event, body: bytes) -> dict[str, str]:
        """By the Standard Webhooks scheme. The time is this machine's, since the receiver compares it with its own."""
        now = str(int(time.time()))
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "holdkeeper",
            "webhook-id": str(event.id),
            "webhook-timestamp": now,
        }
        if self.key:
            signature = hmac.digest(self.key, f"{event.id}.{now}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{_to_base64(signature)}"
        if self._login:
            headers["Authorization"] = f"Basic {self._login}"
        return headers

    def hide_in(self, text: str) -> str:
        """Mask the URL, its parts and the secret in text that others wrote. Short parts stay: they may be any word."""
        parts = urlsplit(self.url)
        secrets = [self.url, self.address]
        pieces = (parts.path, parts.query, self._login, unquote(parts.password or ""), _to_base64(self.key or b""))
        secrets += [piece for piece in pieces if len(piece) >= 8]
        secrets += re.findall(r"[^/?&=:@]{16,}", self.url)
        for secret in secrets:
            text = text.replace(secret, "***")
        return text


def take_from_environment() -> Webhook | None:
    """Both variables are removed, so that policies and the relay's writer do not inherit them."""
    url, secret = (os.environ.pop(name, "").strip() for name in (URL_VARIABLE, SECRET_VARIABLE))
    if url.lower() in ("", "off"):
        return None
    if not _is_web_address(url):
        raise InvalidInput(
            f"{URL_VARIABLE} is not a usable URL; give one that starts with https:// or http:// and names a host, "
            "with no quotes round it, and percent-encode any space or character outside ASCII."
        )
    return Webhook(url, _key(secret) if secret else None)


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and bool(re.fullmatch("[!-~]+", url))


def _key(secret: str) -> bytes:
    found = re.fullmatch("whsec_([A-Za-z0-9+/]+)={0,2}", secret)
    if not found or len(found[1]) % 4 == 1:
        raise InvalidInput(
            f"{SECRET_VARIABLE} is not whsec_ followed by base64; make one with: echo whsec_$(openssl rand -base64 32)"
        )
    return base64.b64decode(found[1] + "==")  # the padding is optional


def _to_base64(value: bytes) -> str:
    return base64.b64encode(value).decode()
