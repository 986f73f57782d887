"""Asks each question once. Replies are kept as they come, so a stopped command goes on."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ecpo_ray.assistant.questions import Question, Reply
from ecpo_ray.assistant.server import Server
from ecpo_ray.assistant.settings import AssistantSettings
from ecpo_ray.digests import digest
from ecpo_ray.errors import InputError
from ecpo_ray.files import read_bytes
from ecpo_ray.reports.progress import stage_progress

log = logging.getLogger(__name__)


class _Kept(BaseModel):
    key: str
    text: str
    cut_off: bool


@dataclass(frozen=True)
class Assistant:
    settings: AssistantSettings
    cache: Path
    """JSON lines. Failures are not kept, so the next run asks those questions again."""

    def __call__(self, questions: Sequence[Question]) -> list[Reply]:
        replies = self._kept()
        keys = list(map(self._key, questions))
        if new := {k: q for k, q in zip(keys, questions, strict=True) if k not in replies}:
            self._ask(list(new.values()), replies)
        for failure, count in Counter(replies[key].failure for key in keys).items():
            if failure is not None:
                log.warning("warning: %d of %d got no reply: %s", count, len(keys), failure)
        return [replies[key] for key in keys]

    def _ask(self, questions: Sequence[Question], replies: dict[str, Reply]) -> None:
        if self.settings.server is None:
            from ecpo_ray.assistant.local import LocalModel

            answer = LocalModel(self.settings).answer
        else:
            answer = Server(self.settings).answer
        try:
            self.cache.parent.mkdir(parents=True, exist_ok=True)
            file = self.cache.open("a", encoding="ascii", buffering=1)
        except OSError as error:
            raise InputError(f"cannot keep the replies: {error.strerror}", self.cache) from None
        before = len(replies)
        with file, stage_progress("asking", 0, len(questions)) as show:
            file.write("\n" if file.tell() else "")  # the last line may have been cut short

            def note(question: Question, reply: Reply) -> None:
                replies[key := self._key(question)] = reply
                if reply.failure is None:
                    kept = _Kept(key=key, text=reply.text, cut_off=reply.cut_off)
                    file.write(json.dumps(kept.model_dump()) + "\n")
                show(len(replies) - before, {})

            answer(questions, note)

    def _kept(self) -> dict[str, Reply]:
        replies = {}
        for line in read_bytes(self.cache).splitlines() if self.cache.exists() else ():
            with suppress(ValidationError):
                kept = _Kept.model_validate_json(line)
                replies[kept.key] = Reply(kept.text, kept.cut_off)
        return replies

    def _key(self, question: Question) -> str:
        settings = self.settings
        return digest(
            json.dumps([settings.model, settings.max_tokens, question.text, question.schema])
        )
