"""Call a flaky service until it answers, backing off between attempts."""

import asyncio

from taskreg import RetryPolicy, TaskRegistry

outages = [ConnectionError("refused"), ConnectionError("reset")]


async def fetch_price():
    if outages:
        print(f"attempt failed: {outages[0]}")
        raise outages.pop(0)
    return 42


async def main():
    async with TaskRegistry() as tasks:
        policy = RetryPolicy(attempts=5, initial=0.02, on=ConnectionError)
        print("price:", await tasks.schedule_retry(fetch_price, policy, timeout=30))


asyncio.run(main())
