"""Gives each of several tasks a sandbox of its own, and runs them together."""

import asyncio

from skerry import AsyncClient


async def evaluate(client: AsyncClient, expression: str) -> str:
    async with await client.create(labels={"example": "many-at-once"}) as sandbox:
        result = await sandbox.run(["python3"], stdin=f"print({expression})", timeout=60)
        return f"{expression} = {result.stdout.strip()}"


async def main() -> None:
    async with AsyncClient() as client:
        tasks = [evaluate(client, expression) for expression in ("6 * 7", "2 ** 100", "7 / 2")]
        print("\n".join(await asyncio.gather(*tasks)))


asyncio.run(main())
