"""PostgreSQL as it is really set up."""

import psycopg
import pytest
from sqlalchemy import text

from streamrl.errors import FatalError
from streamrl.store.database import open_database

TEXT = "caf\u00e9 \U0001f600"


def database_in(postgres, encoding):
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE in_{encoding} ENCODING '{encoding}' TEMPLATE template0")
    return postgres.url(f"in_{encoding}")


def test_a_cluster_made_in_the_c_locale_works_and_one_in_latin1_is_refused(postgres, tmp_path):
    engine = open_database(database_in(postgres, "sql_ascii"), tmp_path)
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT CAST(:value AS jsonb)"), {"value": f'"{TEXT}"'}) == TEXT
    engine.dispose()
    with pytest.raises(FatalError, match=r"LATIN1.*UTF8"):
        open_database(database_in(postgres, "latin1"), tmp_path)


def test_a_vanished_server_has_a_deadline_which_the_url_may_change(postgres, tmp_path):
    engine = open_database(postgres.new_database() + "?keepalives_idle=7", tmp_path)
    with engine.connect() as connection:
        parameters = connection.connection.driver_connection.info.get_parameters()
    engine.dispose()
    assert (parameters["keepalives_idle"], parameters["tcp_user_timeout"]) == ("7", "40000")


def test_a_password_with_an_at_sign_is_not_shown(tmp_path):
    with pytest.raises(FatalError, match="%40") as raised:
        open_database("postgresql://me:hun@ter2@127.0.0.1/db", tmp_path)
    assert "ter2" not in str(raised.value)
