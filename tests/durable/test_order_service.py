"""The order example: its own tests, and the service itself on each database, as its user would run it."""

import runpy
import shutil

import pytest
from fastapi.testclient import TestClient
from jobs.helpers import until
from programs import ROOT, output_of

pytest.importorskip("sqlalchemy")
EXAMPLE = ROOT / "examples" / "orders"


def test_its_own_tests_pass_and_touch_no_real_store(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "orders", ignore=shutil.ignore_patterns("*.db*"))
    assert output_of("-m", "pytest", "-q", cwd=folder)[-1].startswith("6 passed")
    assert not (folder / "orders.db").exists()


def test_it_ships_undoes_and_refunds_across_a_restart(site, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", site.url)
    service = runpy.run_path(str(EXAMPLE / "service.py"))
    site.callback(service["engine"].dispose)
    with TestClient(service["app"]) as client:
        for number in (1, 2):
            client.post("/orders", json={"id": number, "item": "kettle"}).raise_for_status()
        client.post("/webhooks/payment/1", json={"charge": "ch_1"})
        client.post("/webhooks/fraud/2", json={"ok": False})
    with TestClient(service["app"]) as client:
        client.post("/webhooks/stock/1", json={})
        client.post("/webhooks/fraud/1", json={})
        until(lambda: client.get("/orders/1").json()["actions"] == ["ship, paid by ch_1"])
        until(lambda: client.get("/orders/2").json()["state"] == "undone")
        client.post("/webhooks/payment/2", json={"charge": "ch_2"})
        until(lambda: client.get("/orders/2").json()["actions"] == ["refund ch_2"])
