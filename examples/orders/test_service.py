"""The service's own tests, in virtual time. Run `pytest` in this folder."""

from datetime import timedelta

import pytest
import service
from fastapi.testclient import TestClient
from sqlalchemy import create_engine

from taskreg.testing import virtual

# Without `with`, the client does not run the lifespan, so it is `virtual` that enters the scheduler.
client = TestClient(service.app)


@pytest.fixture(autouse=True)
def clock(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/orders.db")
    service.Base.metadata.create_all(engine)
    service.sessions.configure(bind=engine)
    with virtual(service.jobs) as clock:
        yield clock
    engine.dispose()


def place():
    return client.post("/orders", json={"id": 42, "item": "kettle"})


def answer(sender, **body):
    client.post(f"/webhooks/{sender}/42", json=body).raise_for_status()


def order_after(clock, **time):
    clock.advance(timedelta(**time))
    order = client.get("/orders/42").json()
    return order["state"], order["actions"]


def test_an_order_ships_when_the_last_service_confirms(clock):
    place()
    answer("payment", charge="ch_1")
    answer("stock")
    assert order_after(clock, days=1) == ("waiting", [])
    answer("fraud")
    assert order_after(clock) == ("shipped", ["ship, paid by ch_1"])


def test_answers_may_come_early_and_twice(clock):
    answer("payment", charge="ch_1")
    assert (place().status_code, place().status_code) == (201, 409)
    for sender in ("payment", "stock", "stock", "fraud"):
        answer(sender)
    assert order_after(clock, days=3) == ("shipped", ["ship, paid by ch_1"])


def test_a_refusal_undoes_what_the_others_did(clock):
    place()
    answer("stock")
    answer("fraud", ok=False)
    assert order_after(clock) == ("undone", ["release the stock"])


def test_two_days_of_silence_undo_the_order_and_name_who_was_silent(clock):
    place()
    answer("payment", charge="ch_1")
    answer("stock")
    assert order_after(clock, hours=47, minutes=59) == ("waiting", [])
    assert order_after(clock, minutes=1) == ("undone", ["refund ch_1", "release the stock"])
    assert "fraud" in client.get("/orders/42").json()["why"]


def test_a_late_payment_is_refunded(clock):
    place()
    assert order_after(clock, days=2) == ("undone", [])
    answer("payment", charge="ch_1")
    assert order_after(clock) == ("undone", ["refund ch_1"])


def test_an_order_that_is_rolled_back_leaves_no_job(clock):
    with service.sessions() as session:
        service.checkout(session, 42, "kettle")
        session.rollback()
    clock.advance(timedelta(days=3))
    assert (client.get("/orders/42").status_code, service.jobs.store.jobs()) == (404, [])
