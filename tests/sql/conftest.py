import pytest
from sqlalchemy import create_engine

from tests.sql.shop import Shop
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The shared server's database, emptied: much quicker than making a new one."""
    url = postgres.url.replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(url)
    with engine.begin() as connection:
        connection.exec_driver_sql("DROP SCHEMA IF EXISTS public, bus CASCADE; CREATE SCHEMA public")
    engine.dispose()
    return url


@pytest.fixture(params=["postgresql+psycopg", "postgresql+asyncpg", "sqlite", "sqlite+aiosqlite"])
async def shop(request, tmp_path):
    driver = request.param
    url = f"sqlite:///{tmp_path}/shop.db" if "sqlite" in driver else request.getfixturevalue("postgres_url")
    shop = Shop(url, driver)
    yield shop
    await shop.close()
