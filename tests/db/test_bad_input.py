"""A foreseeable mistake gets one sentence, with its cause and cure, and never a password."""

import re
import secrets
from urllib.parse import quote, urlsplit

import pytest
from support import GATEWAY_SQL, Proxy, holdkeeper, sql

from holdkeeper import HoldkeeperError, InvalidInput, Ledger
from holdkeeper.db.url import connection_options

ODD_PASSWORD = "hunter2 @/:?#%&='\"\\[ü],$swordfish"


def refusal(url, *args, expect, **options):
    done = holdkeeper(url, *args, expect=expect, **options)
    assert done.stdout == ""
    [sentence] = done.stderr.splitlines()
    assert sentence.endswith(".")
    assert not re.search(r"\. [A-Z]|hunter2|swordfish", sentence)
    return sentence


@pytest.mark.parametrize("command", ["migrate", "tick", "run", "audit export", "audit verify", "audit head"])
def test_a_missing_url_never_falls_back_to_a_local_database(url, command):
    parts = urlsplit(url)
    libpq = {"PGHOST": parts.hostname, "PGPORT": str(parts.port), "PGUSER": parts.username}
    libpq |= {"PGPASSWORD": parts.password, "PGDATABASE": parts.path[1:]}
    sentence = refusal(None, *command.split(), env=libpq, expect=2)
    assert "DATABASE_URL" in sentence
    assert "holdkeeper dev" in sentence


@pytest.mark.parametrize(
    "form",
    [
        "mysql://me:hunter2@{server}/db",
        "postgresql://me:hunter2%zz@{server}/db",
        "postgresql://me:hunter2@{server}/swordfish@{server}/db",
        "postgresql://{server}/hunter2@{server}/db",
    ],
)
def test_a_malformed_url(postgres, form):
    assert "malformed" in refusal(form.format(server=f"127.0.0.1:{postgres.port}"), "tick", expect=2)


@pytest.mark.parametrize(
    "malformed",
    [
        "hunter2",
        "postgresql://",
        "postgresql://me:hunter2",
        "postgresql://me:hunter2@db.invalid:99999/db",
        "postgresql://me:hunter2@db..invalid/db",
        "postgresql://me:hunter2@[::1/db",
        "postgresql://me:12\0hunter2@db.invalid/db",
        "postgresql://me:hunter2%ff@db.invalid/db",
        "postgresql://me:hunter2\udcff@db.invalid/db",
        "host=db.invalid password=my hunter2",
        "dbname=postgresql://me:hunter2@db.invalid/db",
        "host=me:hunter2@db.invalid",
        *(
            f"postgresql://me:{password}@db.invalid/db"
            for password in ("a@hunter2", "a/hunter2", "1/hunter2", "hunter2@", "a@b/hunter2", "a@b:hunter2", "a@b?c")
        ),
    ],
    ids=ascii,
)
def test_a_url_that_could_spill_its_password_is_refused_before_any_connection(malformed):
    with pytest.raises(InvalidInput, match="malformed") as refused:
        connection_options(malformed)
    assert "hunter2" not in str(refused.value)
    assert refused.value.__context__ is None or refused.value.__suppress_context__


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "postgresql+asyncpg", "postgres+psycopg2"])
def test_a_drivers_suffix_is_accepted(url, scheme):
    with Ledger(url.replace("postgresql", scheme, 1), timeout=60) as ledger:
        assert ledger.set_budget("acme", cap=1).cap == 1


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("postgresql://me:hunter2@db.invalid/db?schema=public", "schema"),
        ("postgresql://me:password@db.invalid/db?sslmode=require&pgbouncer=true", "pgbouncer"),
        ("postgresql+asyncpg://me:hunter2@db.invalid/db?ssl=require", "ssl"),
        ("host=db.invalid database=db password=hunter2", "database"),
    ],
)
def test_an_unknown_parameter_is_named(given, name):
    with pytest.raises(InvalidInput) as refused:
        connection_options(given)
    assert (
        str(refused.value) == f"The database URL has the unknown parameter {name!r}; remove it from the url argument."
    )


@pytest.mark.parametrize(
    "given",
    [
        "postgresql://me:a/b?hunter2=c@db.invalid/db",
        "postgresql://me:a/b?hunter%32=c@db.invalid/db",
        "postgresql://db.invalid/db?password=a&hunter2=c",
        "host=db.invalid password = my hunter2 = c",
    ],
)
def test_a_piece_of_a_password_is_not_named_as_a_parameter(given):
    with pytest.raises(InvalidInput, match="unknown parameter") as refused:
        connection_options(given)
    assert "hunter" not in str(refused.value)


def test_our_variable_wins_unless_it_is_empty_and_an_option_wins_over_both(url, empty_url):
    holdkeeper(empty_url, "audit", "head", env={"HOLDKEEPER_DATABASE_URL": url})
    holdkeeper(url, "audit", "head", env={"HOLDKEEPER_DATABASE_URL": ""})
    holdkeeper(empty_url, "--database-url", url, "audit", "head", env={"HOLDKEEPER_DATABASE_URL": empty_url})
    holdkeeper(None, "--database-url", empty_url, "audit", "head", "--database-url", url)


@pytest.mark.parametrize("source", ["DATABASE_URL", "HOLDKEEPER_DATABASE_URL", "the url argument"])
def test_each_error_names_the_source_of_the_url(postgres, url, monkeypatch, source):
    monkeypatch.setenv("DATABASE_URL", url)
    with Proxy(url) as proxy:
        proxy.refuse()
        wrong_password = postgres.url_for("holdkeeper", password="wrong")
        for wrong in ("nonsense", f"{url}?a=b", f"{url}?sslmode=x", f"{url}x", wrong_password, proxy.url):
            if source.isupper():
                monkeypatch.setenv(source, wrong)
            with (
                pytest.raises(HoldkeeperError) as failed,
                Ledger(None if source.isupper() else wrong, timeout=1) as own,
            ):
                own.balance("acme")
            assert re.findall(r"\w*DATABASE_URL|the url argument", str(failed.value)) == [source]


@pytest.mark.parametrize("command", ["--database-url {} tick", "tick --database-url {}", "run --database-url {}?a=b"])
def test_an_error_names_the_option_if_that_was_used(url, command):
    sentence = refusal(url, *command.format(f"{url}x").split(), expect=None, timeout=60)
    assert "--database-url" in sentence
    assert "DATABASE_URL" not in sentence


def test_an_at_sign_is_fine_where_it_is_unambiguous():
    options = connection_options("postgresql://db.invalid/books%40home?user=me@work")
    assert (options["dbname"], options["user"]) == ("books@home", "me@work")


@pytest.mark.parametrize("option", ["sslmode", "connect_timeout", "keepalives_idle"])
def test_a_bad_option_is_named(url, option):
    assert f"bad value for {option};" in refusal(f"{url}?{option}=hunter2", "tick", expect=2)


@pytest.mark.parametrize("command", ["migrate", "tick", "audit head"])
def test_a_wrong_password(postgres, command):
    wrong = postgres.url_for("holdkeeper", password=ODD_PASSWORD)
    assert "user or password" in refusal(wrong, *command.split(), expect=1)


def test_an_odd_password_works_and_stays_out_of_later_errors(postgres, url):
    role = f"odd_{secrets.token_hex(6)}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD $pw${ODD_PASSWORD}$pw$")
    known = postgres.url_for(urlsplit(url).path[1:], role, ODD_PASSWORD)
    assert "--grant-daemon" in refusal(known, "tick", expect=1)
    assert '"absent" does not exist' in refusal(postgres.url_for("absent", role, ODD_PASSWORD), "tick", expect=1)


def test_a_misplaced_url_is_quoted_without_its_password():
    assert "me:***@" in refusal(None, "migrate", "postgresql://me:hunter2@db.invalid/books", expect=2)


def test_a_server_that_cannot_be_reached(url):
    with Proxy(url) as proxy:
        proxy.refuse()
        unreachable = f"postgresql://me:{quote(ODD_PASSWORD, safe='')}@127.0.0.1:{proxy.port}/db"
        assert "Cannot reach" in refusal(None, "tick", "--database-url", unreachable, expect=1)


@pytest.mark.parametrize("command", ["tick", "audit export", "audit verify", "audit head"])
def test_an_unmigrated_database_is_left_as_it_is(empty_url, command):
    assert "run `holdkeeper migrate`" in refusal(empty_url, *command.split(), expect=1)
    assert sql(empty_url, "SELECT to_regnamespace('holdkeeper')") == [(None,)]


def test_a_gateway_table_that_lacks_columns(empty_url):
    sql(empty_url, GATEWAY_SQL + "ALTER TABLE cost_ledger_hold DROP refunded_at, DROP refund_reason")
    assert "cost_ledger_hold lacks refunded_at, refund_reason" in refusal(empty_url, "migrate", expect=1)


def test_a_setting_that_is_not_a_duration(url):
    sentence = refusal(url, "run", env={"CYBEROS_AI_EXPIRY_TICK_SECONDS": "soon"}, expect=2, timeout=60)
    assert "CYBEROS_AI_EXPIRY_TICK_SECONDS is 'soon', which is not a duration" in sentence


@pytest.mark.parametrize("content", [b"tenant,spent\nacme,5\n", b'{"level": "info"}\n', bytes(range(256)) * 9], ids=len)
def test_a_file_that_is_not_an_export(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert "is not an audit export" in refusal(None, "audit", "verify", "--file", tmp_path / "file", expect=2)


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_file_that_cannot_be_read(tmp_path, name):
    assert "Cannot read" in refusal(None, "audit", "verify", "--file", tmp_path / name, expect=2)


def test_a_head_that_is_not_one(url):
    assert "SEQ:HASH" in refusal(url, "audit", "verify", "--head", "12:abc", expect=2)
