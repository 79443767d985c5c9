"""The one event loop on which users' async functions run. A client that they keep stays bound to it between steps."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlhfjax-async", daemon=True).start()
    return loop


def start(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Runs it in the background."""

    async def guarded() -> Result:
        try:
            return await coroutine
        except SystemExit as error:  # it would end the loop
            raise RuntimeError(f"sys.exit({error.code!r}) was called") from error

    return asyncio.run_coroutine_threadsafe(guarded(), _loop())
