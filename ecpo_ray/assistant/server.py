"""Asks an OpenAI-compatible server. Its key is read from the environment, and never shown."""

import asyncio
import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx
from pydantic import BaseModel, Field, ValidationError

from ecpo_ray.assistant.questions import Note, Question, Reply
from ecpo_ray.assistant.settings import AssistantSettings
from ecpo_ray.errors import InputError, RunError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 120.0
_PASSING = (408, 409, 429)
_OF_ONE_QUESTION = (400, 413, 422)


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class _Passing(Exception):
    """Another attempt may succeed."""


class Server:
    def __init__(self, settings: AssistantSettings) -> None:
        self._settings = settings
        self._key = os.environ.get(settings.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"${settings.api_key_env} holds a character that no key has")
        self._free_at = 0.0

    def answer(self, questions: Sequence[Question], note: Note) -> None:
        asyncio.run(self._answer(questions, note))

    async def _answer(self, questions: Sequence[Question], note: Note) -> None:
        waiting, count = iter(questions), self._settings.concurrency
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=count)
        async with httpx.AsyncClient(headers=headers, timeout=None, limits=limits) as client:

            async def work() -> None:
                for question in waiting:
                    note(question, await self._reply(client, question))

            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(count):
                        workers.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _reply(self, client: httpx.AsyncClient, question: Question) -> Reply:
        settings = self._settings
        for attempt in range(settings.retries + 1):
            if attempt:
                longest = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(attempt - 1, 10))
                await asyncio.sleep(random.uniform(longest / 2, longest))
            await self._turn()
            try:
                async with asyncio.timeout(settings.timeout):
                    url = f"{settings.server}/chat/completions"
                    return self._read(await client.post(url, json=self._body(question)))
            except TimeoutError:
                failure = f"no reply in {settings.timeout:g} s"
            except (httpx.RequestError, _Passing) as error:
                failure = self._without_key(str(error) or type(error).__name__)
                if isinstance(error, httpx.ConnectError) and attempt == settings.retries:
                    raise RunError(f"cannot reach {settings.server}: {failure}") from None
        return Reply(failure=failure)

    async def _turn(self) -> None:
        """Retries count against the rate too."""
        while (wait := self._free_at - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        if self._settings.requests_per_minute:
            self._free_at = time.monotonic() + 60 / self._settings.requests_per_minute

    def _body(self, question: Question) -> dict[str, Any]:
        # JSON cannot carry a lone surrogate as UTF-8.
        text = question.text.encode(errors="replace").decode()
        body = {
            "model": self._settings.model,
            "messages": [{"role": "user", "content": text}],
            "max_completion_tokens": self._settings.max_tokens,
            "temperature": 0,
        }
        if question.schema is not None:
            schema = {"name": "reply", "schema": question.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body

    def _read(self, response: httpx.Response) -> Reply:
        status = response.status_code
        if response.is_success:
            try:
                choice = _Completion.model_validate_json(response.content).choices[0]
            except ValidationError:
                raise _Passing("the reply is no whole chat completion") from None
            cut_off = choice.finish_reason in ("length", "content_filter")
            return Reply(self._without_key(choice.message.content or ""), cut_off)

        said = f"status {status}: {self._without_key(response.text)!r:.200}"
        if status in _PASSING or status >= 500:
            with suppress(ValueError):  # it may also be a date
                pause = min(_LONGEST_PAUSE, float(response.headers.get("Retry-After", "")))
                self._free_at = max(self._free_at, time.monotonic() + pause)
            raise _Passing(said)
        if status in _OF_ONE_QUESTION:
            return Reply(failure=said)
        doubt = f"${self._settings.api_key_env}" if status in (401, 403) else "--server and --model"
        raise InputError(f"{self._settings.server} answers with {said}; check {doubt}")

    def _without_key(self, text: str) -> str:
        """Some servers repeat a key that they refuse. A very short one is a mere placeholder."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text
