from support import Proxy
from support.databases import with_ports

from holdkeeper.db.connection import Database


def test_new_connections_go_first_to_the_host_that_last_answered(postgres, url):
    with Proxy(url) as old_primary, Database(with_ports(url, old_primary.port, postgres.port)) as database:
        old_primary.silence()
        with database.connection(30), database.connection(30):
            assert old_primary.accepted == 1
