"""An order service. An order ships once payment, stock and fraud have all confirmed it, and is undone otherwise.

They answer by webhook, up to two days later and at any worker. The order and its wait are committed together, so there
is no outbox, table of votes or expiry job here. It uses SQLite unless DATABASE_URL names a PostgreSQL database.

    uvicorn service:app
    curl localhost:8000/orders --json '{"id": 42, "item": "kettle"}'
    curl localhost:8000/webhooks/payment/42 --json '{"charge": "ch_1"}'
    curl localhost:8000/webhooks/stock/42 --json '{"ok": false, "reason": "sold out"}'
    curl localhost:8000/orders/42
    taskreg jobs show order-42 --store sqlite:///orders.db
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated, Any, Literal, get_args

from fastapi import Body, FastAPI, HTTPException
from sqlalchemy import ForeignKey, create_engine, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from taskreg import RetryPolicy, all_of
from taskreg.jobs import Scheduler, current_job

Service = Literal["payment", "stock", "fraud"]
DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///orders.db")

engine = create_engine(DATABASE_URL.replace("postgresql://", "postgresql+psycopg://"), pool_pre_ping=True)
sessions = sessionmaker(engine)
jobs = Scheduler(store=DATABASE_URL)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    item: Mapped[str]
    state: Mapped[str] = mapped_column(default="waiting")
    why: Mapped[str | None]


class Action(Base):
    """Stands for a call to a carrier, bank or warehouse. A job may run twice, so the key makes a repeat harmless."""

    __tablename__ = "actions"
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"), primary_key=True)
    text: Mapped[str] = mapped_column(primary_key=True)


@jobs.handler("fulfil")
def fulfil(order_id: int) -> None:
    with sessions.begin() as session:
        session.get_one(Order, order_id).state = "shipped"
        charge = current_job().responses["payment"].get("charge")
        session.merge(Action(order_id=order_id, text=f"ship, paid by {charge}"))


@jobs.handler("undo")
def undo(order_id: int) -> None:
    """Somebody refused or stayed silent. `responses` has those who had said yes."""
    with sessions.begin() as session:
        order = session.get_one(Order, order_id)
        order.state, order.why = "undone", current_job().failure.text
        compensate(session, order_id)


@jobs.handler("undo_late")
def undo_late(order_id: int) -> None:
    """A yes came after the order had failed. `responses` has just that one."""
    with sessions.begin() as session:
        compensate(session, order_id)


def compensate(session: Session, order_id: int) -> None:
    responses = current_job().responses
    if "payment" in responses:
        session.merge(Action(order_id=order_id, text=f"refund {responses['payment'].get('charge')}"))
    if "stock" in responses:
        session.merge(Action(order_id=order_id, text="release the stock"))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    Base.metadata.create_all(engine)
    async with jobs:
        yield


app = FastAPI(lifespan=lifespan)


def checkout(session: Session, order_id: int, item: str) -> None:
    """If the session rolls back, there is neither an order nor a job."""
    session.add(Order(id=order_id, item=item))
    session.flush()
    jobs.schedule_durable(
        f"order-{order_id}",
        "fulfil",
        args=(order_id,),
        wait_for=all_of(get_args(Service)),
        wait_timeout=timedelta(days=2),
        on_failure="undo",
        on_late="undo_late",
        retry=RetryPolicy(attempts=10),
        connection=session,
    )


@app.post("/orders", status_code=201)
def place_order(id: Annotated[int, Body(ge=0, lt=2**31)], item: Annotated[str, Body()]) -> dict[str, object]:
    try:
        with sessions.begin() as session:
            checkout(session, id, item)
    except IntegrityError:
        raise HTTPException(409, f"there is an order {id} already") from None
    return show_order(id)


@app.post("/webhooks/{service}/{order_id}", status_code=204)
async def webhook(service: Service, order_id: int, answer: dict[str, Any]) -> None:
    """`{"ok": false}` refuses. An answer may come twice, or before its order. A real service checks a signature."""
    await jobs.process_response_async(f"order-{order_id}", answer, sender=service)


@app.get("/orders/{order_id}")
def show_order(order_id: int) -> dict[str, object]:
    with sessions() as session:
        order = session.get(Order, order_id)
        if order is None:
            raise HTTPException(404, f"there is no order {order_id}")
        actions = session.scalars(select(Action.text).filter_by(order_id=order_id).order_by(Action.text))
        return {"item": order.item, "state": order.state, "why": order.why, "actions": list(actions)}
