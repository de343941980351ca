"""What each role is refused. The tests go through the catalogue, so they cover whatever is added to it."""

import re
from collections import Counter
from decimal import Decimal

import psycopg
import pytest
from support import holdkeeper, sql
from support.holds import seed, states
from support.pages import ROOT
from support.roles import Site, administer

from holdkeeper import HoldkeeperError, InvalidInput, Ledger, SchemaError, Unavailable
from holdkeeper.errors import Forbidden

# The routines that a role may run with the owner's rights.
FOR_ALL = {"balance", "balance_of", "get", "find"}
FOR_READERS = FOR_ALL | {"needs_callers_rights", "has_lapsed_leases", "count_lapsed_as_owner"}
FOR_READERS |= {"try_verdicts", "try_sync", "claims_on"}
FOR_SPENDERS = FOR_ALL | {"apply", "apply_one", "configure", "write_to_log"}
FOR_SPENDERS |= {"reserve", "heartbeat", "progress", "resize", "settle", "release"}
FOR_BOTH = FOR_READERS | {"seal", "apply_verdicts", "write_to_log"}
FOR_APPS = FOR_BOTH | FOR_SPENDERS | {"create_key", "revoke_key"}
FOR_DAEMONS = FOR_BOTH | {"choose_lapsed_as_owner", "expire_hold_as_owner", "outdated_failures_as_owner"}
FOR_DAEMONS |= {"wait_for_budgets"}
FOR_DAEMONS |= {"note_expiry_failure", "forget_failures", "finish_tick", "record_callers_expiry"}
FOR_DAEMONS |= {"touch_daemon", "forget_daemon", "lease_relay", "retire_relay"}
FOR_DAEMONS |= {"delete_idle_budgets", "catch_up_credit", "claim_events", "finish_attempts", "retry_events"}
FOR_DAEMONS |= {"cover_prefix", "drop_prefix", "note_policy_run"}

RELATIONS = """
    SELECT format('%I.%I', nspname, relname), relkind, quote_ident(attname), nspname = 'holdkeeper'
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE nspname IN ('holdkeeper', 'public') AND relkind IN ('r', 'p', 'v', 'm', 'S') AND attnum = 1"""
ROUTINES = """
    SELECT proname, prosecdef, format('%s holdkeeper.%I(%s)', CASE prokind WHEN 'p' THEN 'CALL' ELSE 'SELECT' END,
        proname, (SELECT string_agg('NULL::' || CASE type::regtype::text
                      WHEN 'anyelement' THEN 'public.cost_ledger_hold' WHEN 'anycompatible' THEN 'text'
                      ELSE type::regtype::text END, ', ') FROM unnest(proargtypes) type))
    FROM pg_proc WHERE pronamespace = 'holdkeeper'::regnamespace"""
# A refusal is known by its words, since the audit table's trigger raises the same code.
TRY_EACH = """DO $$ DECLARE statement text; BEGIN
    FOREACH statement IN ARRAY current_setting('test.statements')::text[] LOOP
        BEGIN
            EXECUTE statement;
            RAISE 'undone';
        EXCEPTION WHEN OTHERS THEN
            IF SQLERRM !~ '^(permission denied|must be owner)' THEN
                RAISE INFO '%', statement;
            END IF;
        END;
    END LOOP;
END $$"""


def not_refused(url, statements):
    """Those that get past the check of rights. Each is rolled back."""
    statements, notices = list(statements), set()
    with psycopg.connect(url, options="-c jit=off") as connection:  # helpers leave that to their callers
        connection.add_notice_handler(lambda notice: notices.add(notice.message_primary))
        connection.execute("SELECT set_config('test.statements', %s::text[]::text, true)", [statements])
        connection.execute(TRY_EACH)
    return [statement for statement in statements if statement in notices]


def writes(site):
    yield "CREATE TABLE holdkeeper.mine ()"
    yield "CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz LANGUAGE sql AS 'SELECT now()'"
    for name, kind, column, _ in sql(site.admin, RELATIONS):
        if kind == "S":
            yield from (f"SELECT nextval('{name}')", f"SELECT setval('{name}', 1)")
        elif kind == "r":
            yield from (f"INSERT INTO {name} DEFAULT VALUES", f"UPDATE {name} SET {column} = DEFAULT")
            yield from (f"DELETE FROM {name}", f"TRUNCATE {name}", f"DROP TABLE {name}", f"LOCK {name}")
            yield from (f"SELECT FROM {name} FOR UPDATE", f"ALTER TABLE {name} DISABLE TRIGGER USER")
            yield f"CREATE TRIGGER t BEFORE UPDATE ON {name} EXECUTE FUNCTION suppress_redundant_updates_trigger()"


def assert_rights(site, url, privileged):
    """The role may write to nothing, and run just these routines with the owner's rights. With none, it has nothing."""
    is_spender = privileged == FOR_SPENDERS
    assert not_refused(url, writes(site)) == []
    relations, routines = sql(site.admin, RELATIONS), sql(site.admin, ROUTINES)
    [(role,)] = sql(url, "SELECT current_user")
    # A view that cannot be updated says so before any check of rights.
    may_write = "SELECT name FROM unnest(%s::text[]) name WHERE has_table_privilege(%s, name, 'INSERT, UPDATE, DELETE')"
    assert sql(site.admin, may_write, [name for name, *_ in relations], role) == []

    reads = {f"SELECT * FROM {name}": is_ours or site.kind == "ledger" for name, _, _, is_ours in relations}
    readable = [
        read for read, is_ours in reads.items() if privileged and is_ours and not read.endswith(("_seq", "flushes"))
    ]
    assert not_refused(url, reads) == (["SELECT * FROM holdkeeper.installation"] if is_spender else readable)

    passed = not_refused(url, [call for *_, call in routines])
    definers = {name for name, is_definer, call in routines if is_definer and call in passed}
    assert definers == privileged & {name for name, *_ in routines}
    assert bool(passed) == bool(privileged)


def assert_each_role_has_its_rights(site, *, narrow_too=False):
    if narrow_too:
        assert_rights(site, site.reader, FOR_READERS)
        assert_rights(site, site.spender, FOR_SPENDERS if site.kind == "ledger" else set())
    assert_rights(site, site.app, FOR_APPS)
    assert_rights(site, site.daemon, FOR_DAEMONS)
    assert_rights(site, site.other, set())


@pytest.fixture
def site(postgres):
    with Site(postgres) as site:
        yield site.grant()


@pytest.mark.parametrize("kind", ["ledger", "gateway"])
@pytest.mark.parametrize("defaults", ["strict", "permissive"])
def test_each_role_has_just_its_rights_also_after_an_upgrade(postgres, kind, defaults):
    with Site(postgres, kind) as site:
        if defaults == "permissive":
            site.give_everything_by_default()
        assert_each_role_has_its_rights(site.grant())
        site.upgrade()
        assert_each_role_has_its_rights(site, narrow_too=True)


def test_a_migration_that_names_no_role_lets_nobody_in(postgres):
    with Site(postgres) as site:
        site.give_everything_by_default()
        holdkeeper(site.owner, "migrate")
        assert_rights(site, site.app, set())


def test_grants_outlive_the_functions_and_follow_a_renamed_role(site):
    site.give_everything_by_default()
    sql(site.owner, "DROP FUNCTION holdkeeper.apply, holdkeeper.expire_hold; CREATE TABLE holdkeeper.added (n serial)")
    renamed = site.names["app"] + " renamed"
    administer(site.admin, "ALTER ROLE {} RENAME TO {}", site.names["app"], renamed)
    site.app = site.url_of(renamed)
    site.upgrade()
    assert_each_role_has_its_rights(site)


def test_one_role_may_be_both_and_drop_owned_ends_it_for_good(site):
    holdkeeper(site.owner, "migrate", "--grant-daemon", site.names["app"])
    site.upgrade()
    assert_rights(site, site.app, FOR_APPS | FOR_DAEMONS)
    administer(site.admin, "DROP OWNED BY {}", site.names["app"])
    site.upgrade()
    assert_rights(site, site.app, set())


def migrate_roles(site, **roles):
    with Ledger(site.owner) as ledger:
        ledger.migrate(**{option: [site.names[role]] for option, role in roles.items()})


def test_grants_add_up_and_a_revoke_lets_a_role_be_narrowed(site):
    migrate_roles(site, grant_reader="spender")
    app, daemon = site.names["app"], site.names["daemon"]
    with Ledger(site.app) as connected:
        connected.set_budget("acme", cap=10)
        holdkeeper(site.owner, "migrate", "--revoke", app, "--grant-spender", app, "--revoke", daemon)
        with pytest.raises(Forbidden):
            connected.set_budget("acme", cap=20)
        connected.reserve("acme", 1, ttl=60)
    site.upgrade()
    assert_rights(site, site.spender, FOR_SPENDERS | FOR_READERS)
    assert_rights(site, site.app, FOR_SPENDERS)
    assert_rights(site, site.daemon, set())


def test_a_narrow_grant_on_a_role_that_can_do_more_is_refused(site):
    administer(site.admin, "ALTER ROLE {0} NOINHERIT; GRANT {1} TO {0}", site.names["other"], site.names["app"])
    for roles, cause in [
        ({"grant_spender": "app"}, "could still make room by a wider grant.*--revoke"),
        ({"grant_spender": "reader", "grant_app": "reader"}, "by a wider grant"),
        ({"grant_reader": "daemon"}, "could still change the ledger by a wider grant"),
        ({"grant_spender": "other"}, f"as a member of '{site.names['app']}'"),
        ({"grant_reader": "owner"}, "as the owner or a superuser"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            migrate_roles(site, **roles)
    assert not_refused(site.reader, ["SELECT holdkeeper.seal()"]) == []


def test_a_gateways_database_has_no_spender(gateway_url):
    with Ledger(gateway_url) as ledger, pytest.raises(SchemaError, match="belong to a gateway"):
        ledger.migrate(grant_spender=[sql(gateway_url, "SELECT current_user")[0][0]])


def test_an_upgrade_keeps_what_the_owner_granted_to_a_reader(site):
    grant = "GRANT USAGE ON SCHEMA holdkeeper TO {0}; GRANT SELECT ON holdkeeper.charges TO {0}"
    administer(site.owner, grant, site.names["other"])
    site.upgrade()
    assert sql(site.other, "SELECT count(*) FROM holdkeeper.charges") == [(0,)]
    assert not_refused(site.other, ["SELECT FROM holdkeeper.audit", "SELECT holdkeeper.seal()"]) == []


def test_granting_to_the_owner_takes_nothing_from_it(site):
    holdkeeper(site.owner, "migrate", "--grant-app", site.names["owner"])
    site.upgrade()
    seed(site.owner, 1)
    with Ledger(site.owner) as ledger:
        assert ledger.run_tick().holds_succeeded == 1


def test_a_granted_role_cannot_grant_itself_more(site):
    refusal = holdkeeper(site.daemon, "migrate", "--grant-app", site.names["daemon"], expect=1)
    assert "lacks a right" in refusal.stderr
    assert_rights(site, site.daemon, FOR_DAEMONS)


@pytest.mark.parametrize("spelling", ["Mixed Case-{}", "{}\"; '\\,%s {{é}} $$ @host@"])
def test_role_names_that_need_quoting(postgres, spelling):
    with Site(postgres, spelling=spelling) as site:
        holdkeeper(site.owner, "migrate", "--grant-app", site.names["app"], "--grant-daemon", site.names["daemon"])
        site.upgrade()
        assert_each_role_has_its_rights(site)


def test_the_daemon_makes_no_ledger_call_and_the_application_no_tick(site):
    with Ledger(site.app) as app:
        daemon = Ledger(site.daemon)
        app.set_budget("acme", cap=10)
        hold = app.reserve("acme", 1, ttl=60)
        for call in (
            lambda: daemon.reserve("acme", 1, ttl=60),
            lambda: daemon.settle(hold.id, 1),
            lambda: daemon.release(hold.id),
            lambda: daemon.adjust("acme", 1, reference="a"),
            lambda: daemon.set_budget("acme", cap=None),
            app.run_tick,
        ):
            with pytest.raises(HoldkeeperError, match="lacks a right"):
                call()
        with pytest.raises(Unavailable, match=r"2 costs could not be sent.*lacks a right"):
            daemon.close()
        others = '[{"op": "reserve", "tenant": "acme", "reference": "r", "amount": 1}, {"op": "adjust", "amount": 1}]'
        [(answers,)] = sql(site.daemon, "CALL holdkeeper.submit('verdicts', %s, NULL, NULL, NULL)", others)
        assert [answer["status"] for answer in answers] == ["invalid_input"] * 2
        balance = app.balance("acme")
    assert (balance.cap, balance.spent, balance.held) == (10, 0, 1)


def test_every_routine_that_the_file_names_exists(url, gateway_url):
    text = (ROOT / "src/holdkeeper/sql/privileges.sql").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"'\{([^}]*)\}'", text))))
    assert FOR_APPS | FOR_DAEMONS <= named <= {name for each in (url, gateway_url) for name, *_ in sql(each, ROUTINES)}


def test_every_routine_with_the_owners_rights_fixes_its_search_path(any_url):
    paths = """SELECT DISTINCT 'search_path=pg_catalog, pg_temp' = ANY (proconfig) FROM pg_proc
               WHERE pronamespace = 'holdkeeper'::regnamespace AND prosecdef"""
    assert sql(any_url, paths) == [(True,)]


def test_no_routine_with_the_owners_rights_takes_a_value_of_any_type(url):
    # A caller's own type brings its own casts, which would run as the owner.
    polymorphic = """SELECT proname FROM pg_proc JOIN pg_type ON pg_type.oid = ANY (proargtypes)
                     WHERE pronamespace = 'holdkeeper'::regnamespace AND prosecdef AND typtype = 'p'"""
    assert sql(url, polymorphic) == []


# Each of these fails if it is ever used in place of the real one.
LOOKALIKES = """
    CREATE FUNCTION mine.used() RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RAISE ''a lookalike was used''; END';
    CREATE FUNCTION mine.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS 'SELECT now() WHERE mine.used()';
    CREATE FUNCTION mine.minus(numeric, numeric) RETURNS numeric LANGUAGE sql AS 'SELECT 0 WHERE mine.used()';
    CREATE OPERATOR mine.- (LEFTARG = numeric, RIGHTARG = numeric, FUNCTION = mine.minus);
    CREATE FUNCTION mine.sha256(bytea) RETURNS bytea LANGUAGE sql AS 'SELECT $1 WHERE mine.used()';
    CREATE TEMP TABLE cost_ledger_hold (); CREATE TEMP TABLE cost_ledger (); CREATE TEMP TABLE budget ();
    CREATE TEMP TABLE audit_pending (); CREATE TEMP TABLE policy (); CREATE TEMP TABLE inserted ();
    SET search_path = mine, pg_catalog"""


def session_with_lookalikes(site, role):
    administer(site.admin, "DROP SCHEMA IF EXISTS mine CASCADE; CREATE SCHEMA mine AUTHORIZATION {}", site.names[role])
    connection = psycopg.connect(getattr(site, role), autocommit=True)
    connection.execute(LOOKALIKES)
    return connection


def test_a_callers_search_path_and_temporary_tables_change_nothing(site):
    with Ledger(site.app) as ledger:
        ledger.set_budget("acme", cap=10)
    with session_with_lookalikes(site, "app") as app:
        reserve = "SELECT status, hold_id FROM holdkeeper.reserve('acme', %s, '60 s', %s)"
        assert app.execute(reserve, [11, "a"]).fetchone() == ("over_budget", None)
        _, hold_id = app.execute(reserve, [4, "b"]).fetchone()
        assert app.execute("SELECT status FROM holdkeeper.settle(%s, 3)", [hold_id]).fetchone() == ("ok",)
        assert app.execute("SELECT available FROM holdkeeper.balance('acme')").fetchone() == (Decimal(7),)
        assert app.execute("SELECT seq FROM holdkeeper.seal()").fetchone() == (3,)
    seed(site.owner, 1)
    with session_with_lookalikes(site, "daemon") as daemon:
        chosen = "unnest(holdkeeper.choose_lapsed_as_owner(5, now(), now(), '{}'))"
        expire = f"SELECT holdkeeper.expire_hold_as_owner({chosen}, 't', now())"
        assert daemon.execute(expire).fetchall() == [(True,)]
    assert Counter(states(site.owner)) == {"reconciled": 1, "expired": 1}
    holdkeeper(site.app, "check")


@pytest.mark.parametrize("type_name", ["date", "text"])
def test_a_callers_temporary_type_is_never_used_with_the_owners_rights(site, type_name):
    with Ledger(site.app) as ledger:
        ledger.set_budget("acme", cap=10)
    with psycopg.connect(site.app, autocommit=True) as app:
        app.execute(f"CREATE DOMAIN pg_temp.{type_name} AS pg_catalog.{type_name} CHECK (current_user = session_user)")
        # This compiles some of the functions that a reserve goes on to call.
        app.execute("SELECT * FROM holdkeeper.budgets")
        assert app.execute("SELECT status FROM holdkeeper.reserve('acme', 1, '60 s', 'r')").fetchone() == ("ok",)


def test_an_upgrade_by_a_superuser_leaves_every_function_with_the_owner(postgres):
    with Site(postgres).grant() as site:
        sql(site.owner, "DROP FUNCTION holdkeeper.backlog; UPDATE holdkeeper.installation SET functions_sha256 = ''")
        with Ledger(site.admin) as ledger:
            ledger.migrate()
        owners = "SELECT DISTINCT proowner::regrole::text FROM pg_proc WHERE pronamespace = 'holdkeeper'::regnamespace"
        assert sql(site.admin, owners) == [(site.names["owner"],)]
