"""The settings, and single attempts against receivers that misbehave."""

import base64
import itertools
import json
import os
import ssl
import subprocess
import time
from email.utils import formatdate

import pytest
from standardwebhooks import WebhookVerificationError
from support import holdkeeper, holdkeeper_json, require_program
from support.receiver import Receiver

from holdkeeper import InvalidInput
from holdkeeper.events.message import sample
from holdkeeper.events.post import post
from holdkeeper.events.webhook import Webhook, take_from_environment


@pytest.fixture
def configured(monkeypatch):
    def take(url, secret=""):
        monkeypatch.setenv("HOLDKEEPER_WEBHOOK_URL", url)
        monkeypatch.setenv("HOLDKEEPER_WEBHOOK_SECRET", secret)
        return take_from_environment()

    return take


def send(url, seconds=30, **options):
    return post(Webhook(url, None), sample(), time.monotonic() + seconds, **options)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1/SECRET",
        "ftp://127.0.0.1/SECRET",
        "https:///SECRET",
        "http://127.0.0.1:SECRET/",
        "http://127.0.0.1:0/SECRET",
        "http://[::1/SECRET",
        "http://a..invalid/SECRET",
        "http://127.0.0.1/SECRET x",
        "http://127.0.0.1/SECRET\nX: y",
        "http://127.0.0.1/SECRETé",
        '"http://127.0.0.1/SECRET"',
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(configured, url):
    with pytest.raises(InvalidInput, match="HOLDKEEPER_WEBHOOK_URL") as refusal:
        configured(url)
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("secret", ["aHVudGVy", "whsec_", "whsec_aHVudGVy!", "whsec_aHVudGVyx", "whsec_aHVudGVyé"])
def test_a_bad_secret_is_refused_without_being_repeated(configured, secret):
    with pytest.raises(InvalidInput, match="HOLDKEEPER_WEBHOOK_SECRET") as refusal:
        configured("http://127.0.0.1/", secret)
    assert "aHVudGVy" not in str(refusal.value)


@pytest.mark.parametrize("name", ["HOLDKEEPER_WEBHOOK_URL", "HOLDKEEPER_WEBHOOK_SECRET"])
def test_a_bad_setting_stops_the_daemon_at_its_start(url, receiver, name):
    done = holdkeeper(url, "run", env=receiver.env | {name: "hunter2 "}, expect=2, timeout=60)
    assert done.stderr.startswith(name)
    assert done.stderr.count("\n") == 1
    assert "hunter2" not in done.stdout + done.stderr


def test_good_settings_leave_the_environment_and_show_in_no_repr(configured):
    webhook = configured(" https://[::1]:8443/a?b=c\n", "whsec_aHVudGVyMg\n")
    assert (webhook.url, webhook.key, repr(webhook)) == ("https://[::1]:8443/a?b=c", b"hunter2", "Webhook()")
    assert not [name for name in os.environ if name.startswith("HOLDKEEPER_WEBHOOK")]
    assert configured("") is configured("off", "whsec_aHVudGVyMg==") is None


def test_a_user_and_password_in_the_url_become_a_header(receiver):
    assert send(receiver.url.replace("//", "//me:p%40ss@") + "?a=1").is_delivered
    [request] = receiver.requests
    assert request.headers["authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert request.headers["host"] == f"127.0.0.1:{receiver.server_port}"
    assert request.path == f"/hooks/{receiver.token}?a=1"


@pytest.mark.parametrize("status", [200, 202, 204, 301, 302, 303, 307, 308, 400, 410, 429, 500, 599])
def test_only_2xx_delivers_and_no_redirect_is_followed(receiver, status):
    receiver.answer = lambda request: status
    answer = send(receiver.url)
    assert (answer.status, answer.is_delivered, len(receiver.requests)) == (status, status < 300, 1)
    assert ("redirects are not followed" in answer.summary) == (300 <= status < 400)


@pytest.mark.parametrize(
    ("text", "least", "most"),
    [
        ("120", 120, 120),
        ("9" * 5000, 10**9, float("inf")),
        (formatdate(4 * 10**9, usegmt=True), 10**6, 4 * 10**9 - time.time()),
        *(
            (text, 0, 0)
            for text in ["Sun Nov  6 08:49:37 1994", "", "-5", "nan", "soon", "²", "1 Jan 99999999999 00:00"]
        ),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_retry_after_is_read_as_seconds_or_a_date(receiver, text, least, most):
    receiver.answer = lambda request: [f"HTTP/1.1 503 X\r\nRetry-After: {text}\r\n\r\n".encode("latin-1")]
    answer = send(receiver.url)
    assert answer.status == 503
    assert least <= answer.retry_after <= most


def dripping(start):
    yield start
    while True:
        time.sleep(0.02)
        yield b"x"


def test_a_receiver_that_drips_its_headers_meets_the_deadline(receiver):
    receiver.answer = lambda request: dripping(b"HTTP/1.1 200 OK\r\nSlow: ")
    answer = send(receiver.url, 0.5)
    assert not answer.is_delivered
    assert "answer within" in answer.summary


@pytest.mark.parametrize("with_body", [False, True])
def test_a_body_that_never_ends_does_not_undo_a_delivery(receiver, with_body):
    receiver.answer = lambda request: dripping(b"HTTP/1.1 200 OK\r\n\r\n")
    assert send(receiver.url, 3, with_body=with_body).is_delivered


def test_little_of_an_endless_reply_is_read(receiver):
    receiver.answer = lambda request: itertools.chain([b"HTTP/1.1 500 X\r\n\r\n"], itertools.repeat(b"x" * 4096))
    assert send(receiver.url, with_body=True).body == "x" * 500
    receiver.answer = lambda request: itertools.repeat(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert "too long" in send(receiver.url).summary


def test_a_reply_that_is_cut_inside_the_url_shows_none_of_it(receiver):
    receiver.answer = lambda request: [f"HTTP/1.1 404 X\r\n\r\n{'x' * 470}{request.path}".encode()]
    assert send(receiver.url, with_body=True).body == "x" * 470 + "***"


def test_a_reply_that_echoes_the_login_does_not_show_it(receiver):
    receiver.answer = lambda request: [f"HTTP/1.1 401 X\r\n\r\n{request.headers['authorization']} open s3same".encode()]
    assert send(receiver.url.replace("//", "//ada:open%20s3same@"), with_body=True).body == "Basic *** ***"


def test_events_test_takes_json_before_its_name_too(receiver):
    assert json.loads(holdkeeper(None, "events", "--json", "test", env=receiver.env).stdout)["delivered"]


@pytest.mark.parametrize(("reply", "cause"), [("", "without an answer"), ("no such {}\r\n", "not HTTP")])
def test_an_answer_that_is_not_http_is_described_and_not_quoted(receiver, reply, cause):
    receiver.answer = lambda request: [reply.format(request.path).encode()]
    summary = send(receiver.url).summary
    assert cause in summary
    assert receiver.token not in summary


def test_nothing_is_sent_after_the_deadline(receiver):
    assert not send(receiver.url, -1).is_delivered
    assert send(receiver.url).is_delivered
    assert len(receiver.requests) == 1


def test_the_environments_proxy_is_used(receiver):
    with Receiver(is_down=True) as behind:
        proxy = {"no_proxy": "", "NO_PROXY": None, "http_proxy": f"http://127.0.0.1:{receiver.server_port}"}
        holdkeeper(None, "events", "test", env=behind.env | proxy)
    assert [request.path for request in receiver.requests] == [behind.url]


def test_https_needs_a_trusted_certificate_for_that_host(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([require_program("openssl"), *make.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Receiver(tls=tls) as receiver:
        assert "certificate is not trusted (self" in send(receiver.url).summary
        trusting = receiver.env | {"SSL_CERT_FILE": str(certificate)}
        misnamed = {"HOLDKEEPER_WEBHOOK_URL": receiver.url.replace("127.0.0.1", "localhost")}
        refused = holdkeeper_json(None, "events", "test", env=trusting | misnamed, expect=1)
        assert refused["summary"] == "The receiver's certificate is not trusted (Hostname mismatch)."
        assert receiver.requests == []
        holdkeeper(None, "events", "test", env=trusting)
        assert receiver.verified(receiver.requests[0])


def test_events_test_sends_a_signed_sample_without_a_database(receiver):
    done = holdkeeper(None, "events", "test", env=receiver.env)
    assert done.stdout == "A signed sample was delivered. The receiver answered 200 OK.\n"
    [request] = receiver.requests
    assert receiver.verified(request)["data"]["test"] is True
    assert request.headers["content-type"] == "application/json"
    request.body += b" "
    with pytest.raises(WebhookVerificationError):
        receiver.verified(request)


def test_events_test_quotes_a_refusal_but_not_the_url(receiver):
    receiver.answer = lambda request: [f"HTTP/1.1 404 X\r\n\r\nCannot POST {request.path}\x1b[2J".encode()]
    done = holdkeeper(None, "events", "test", env=receiver.env | {"HOLDKEEPER_WEBHOOK_SECRET": None}, expect=1)
    assert done.stdout.splitlines() == [
        "An unsigned sample was not delivered. The receiver answered 404 Not Found.",
        r"It said: Cannot POST ***\x1b[2J",
    ]
    assert "webhook-signature" not in receiver.requests[0].headers


def test_events_test_needs_a_url():
    assert "HOLDKEEPER_WEBHOOK_URL is not set" in holdkeeper(None, "events", "test", expect=2).stderr
