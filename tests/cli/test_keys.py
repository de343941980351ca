"""`holdkeeper key`, and the records and checks of keys."""

import os
import subprocess

import pytest
from support import holdkeeper, holdkeeper_json, sql
from support.commands import BIN, environment
from support.proxy import Proxy

from holdkeeper import Conflict, InvalidInput, keys
from holdkeeper.db.connection import Database
from holdkeeper.reports.check import check


@pytest.fixture
def database(url):
    with Database(url) as opened:
        yield opened


def test_a_key_is_printed_once_alone_and_only_its_hash_is_stored(url, database):
    printed = holdkeeper(url, "key", "create", "shop", "--can", "spend", "--prefix", "b:", "--prefix", "a: ").stdout
    [secret] = printed.splitlines()
    key = keys.live_keys(database)[keys.digest(secret)]
    assert (key.name, key.can, key.prefixes) == ("shop", "spend", ("a: ", "b:"))

    assert "is revoked" in holdkeeper(url, "key", "revoke", "shop").stdout
    assert keys.live_keys(database) == {}
    [listed] = holdkeeper_json(url, "key", "list")
    assert listed["revoked_at"] and set(listed) == {"name", "can", "prefixes", "created_at", "revoked_at"}

    export = holdkeeper(url, "audit", "export").stdout
    assert "ai.key_created" in export and "ai.key_revoked" in export
    assert secret[3:] not in export + str(sql(url, "SELECT api_key::text FROM holdkeeper.api_key"))
    holdkeeper(url, "check")


def test_a_key_that_cannot_be_printed_is_not_left_live(url, database):
    def create(**options):
        command = [BIN / "holdkeeper", "key", "create", "shop", "--can", "manage"]
        done = subprocess.run(command, env=environment(url, None), stderr=subprocess.PIPE, text=True, **options)
        assert (done.returncode != 0, keys.live_keys(database)) == (True, {})
        return done.stderr

    assert create(preexec_fn=lambda: os.close(1)).startswith("Standard output is closed")
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as unread:
        assert "so it is revoked" in create(stdout=unread)


def test_a_key_whose_reply_is_lost_is_made_once_and_works(url, database):
    with Proxy(url) as proxy, Database(proxy.url, timeout=60) as far:
        lost = proxy.lose_reply("create_key")
        secret = keys.create_key(far, "shop", "read")
    assert lost.is_set()
    assert list(keys.live_keys(database)) == [keys.digest(secret)]


def test_a_name_is_used_once_and_a_revocation_can_be_repeated(database):
    keys.create_key(database, "shop", "read")
    assert [keys.revoke_key(database, "shop") for _ in range(2)] == [True, False]
    with pytest.raises(Conflict, match="only once"):
        keys.create_key(database, "shop", "manage")
    with pytest.raises(InvalidInput, match="No key has that name"):
        keys.revoke_key(database, "shpo")


def test_bad_names_and_prefixes_make_no_key(database):
    for name, can, prefixes, cause in [
        ("", "read", [], "name"),
        ("two\nlines", "read", [], "name"),
        ("x" * 65, "read", [], "name"),
        ("shop", "admin", [], "spend, read or manage"),
        ("shop", "read", ["a:", ""], "prefix"),
        ("shop", "read", map(str, range(101)), "100 prefixes"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            keys.create_key(database, name, can, prefixes)
    assert keys.list_keys(database) == []


@pytest.mark.parametrize("edit", ["can = 'manage'", "prefixes = '{}'", "revoked_at = NULL", "digest = 'x'"])
def test_check_finds_a_key_that_was_edited_by_hand(url, database, edit):
    keys.create_key(database, "shop", "read", ["a:"])
    keys.revoke_key(database, "shop")
    sql(url, f"UPDATE holdkeeper.api_key SET {edit}")
    assert check(database, lambda records, head: records).problems == [
        "Key 'shop' is not as its audit records leave it."
    ]
