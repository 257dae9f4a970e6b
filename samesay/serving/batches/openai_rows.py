"""The rows of OpenAI's batch files. Each holds the body of a request, and is answered with that of a response."""

import datetime
import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from samesay.errors import InputError
from samesay.serving.answer import Answer
from samesay.serving.batches.columns import Entry
from samesay.serving.batches.rows import VERSION, Carried, error_line, reply_line
from samesay.serving.batches.tasks import Line, Task, judged
from samesay.serving.core import Call, Core
from samesay.serving.execution.scores import scored_prompts
from samesay.serving.inputs.processor import InputProcessor
from samesay.serving.inputs.prompts import check_each
from samesay.serving.openai.choices import Echo
from samesay.serving.openai.errors import RequestError, error_body, reply_failed
from samesay.serving.openai.fields import Fields
from samesay.serving.openai.requests import CompletionRequest, read_request
from samesay.serving.openai.responses import Response
from samesay.serving.openai.served import Served

logger = logging.getLogger(__name__)


class OpenAIRows:
    """Answers such rows in OpenAI's form, or with `plainly` in lines that a table can hold.

    `flags` are the job's settings. A body overrides them, and they override the checkpoint's. Ids and times come from
    `job` and the job's date, so that a job that was resumed ends with the same bytes.
    """

    def __init__(
        self, core: Core, inputs: InputProcessor, served: Served, flags: Mapping[str, Any], job: str, *, plainly: bool
    ) -> None:
        assert inputs.now is not None
        self._core, self._inputs, self._job, self._plainly = core, inputs, job, plainly
        self._served, self._flags = served, flags
        self._created = int(inputs.now.replace(tzinfo=datetime.UTC).timestamp())
        self._warned = False

    def task(self, entry: Entry) -> Task:
        asked, row = self._read(entry), _carried(entry)
        core, inputs, sampling = self._core, self._inputs, asked.sampling
        if asked.generates:
            requests = check_each(lambda prompt: inputs.request(prompt, sampling), asked.prompts)
            tokens = [request.tokens for request in requests]
        else:
            inputs.check_settings(sampling)
            requests, tokens = [], check_each(lambda x: inputs.tokens_to_score(x, sampling.kv_budget), asked.prompts)
        drawing = core.generation(requests, continues=True)
        scored, salt, top = tokens if asked.echo and asked.logprobs else [], sampling.cache_salt, sampling.top_logprobs
        scoring = core.scoring(scored, sampling.kv_budget, sampling.adapter, salt=salt, top=top, steer=sampling.steer)

        def lines() -> list[Line]:
            outlets = zip(requests, drawing.results, strict=True)
            replies = [judged(request, reply) for request, outlet in outlets for reply in outlet.replies.wait()]
            samples = [reply_line(row, reply) for reply in replies]
            if self._plainly:
                return samples
            try:
                if failure := next((reply.error for reply in replies if reply.error), None):
                    raise reply_failed(failure)
                echoes = self._echoes(asked, tokens, scoring) if asked.echo else []
                body = Response(self._served, asked, self._name(row), self._created, echoes).whole(replies)
            except RequestError as error:
                return [self._failure(row, error, samples)]
            return [self._line(row, 200, body, None, samples)]

        answers: list[Answer[Any]] = [*(outlet.replies for outlet in drawing.results), *scoring.results]
        return Task(lines, [call for call in (drawing, scoring) if call.jobs], answers, len(tokens) * sampling.n)

    def refusal(self, entry: Entry, error: InputError) -> Line:
        row = _carried(entry)
        return error_line(row, str(error)) if self._plainly else self._failure(row, error, [])

    def _read(self, entry: Entry) -> CompletionRequest:
        if entry.error:
            raise InputError(entry.error)
        fields, served = Fields(entry.fields), self._served
        fields.need("custom_id", str)
        if fields.take("method", str, "POST") != "POST":
            raise fields.error("method", "must be POST")
        url, body = fields.need("url", str), fields.need("body", dict)
        fields.finish()
        if "max_tokens" in self._flags and body.get("max_tokens") is body.get("max_completion_tokens") is None:
            body = body | {"max_tokens": self._flags["max_tokens"]}
        asked = read_request(url, body, served, self._flags)
        if asked.stream:
            raise fields.error("stream", "cannot be true in a batch file")
        if asked.echo and self._plainly:
            raise fields.error("echo", "has no column in a table; write JSON Lines")
        if asked.fingerprint not in (None, served.fingerprint):
            raise fields.error("fingerprint", f"is {asked.fingerprint:.80}, but the job's is {served.fingerprint}")
        if asked.model not in (None, served.name, *served.adapters) and not self._warned:
            self._warned = True
            logger.warning("line %d asks for the model %.80r, but %s answers", entry.line, asked.model, served.name)
        return asked

    def _echoes(self, asked: CompletionRequest, tokens: list[tuple[int, ...]], scoring: Call[Any]) -> list[Echo]:
        if not asked.logprobs:
            return [Echo(self._served, prompt, ids) for prompt, ids in zip(asked.prompts, tokens, strict=True)]
        scored = scored_prompts(tokens, scoring.results, scoring.jobs)
        return [Echo(self._served, prompt, *own) for prompt, own in zip(asked.prompts, scored, strict=True)]

    def _name(self, row: Carried) -> str:
        return hashlib.sha256(f"{self._job} {row.line}".encode()).hexdigest()[:32]

    def _failure(self, row: Carried, error: InputError, samples: list[Line]) -> Line:
        known = error if isinstance(error, RequestError) else RequestError(str(error))
        body = error_body(known.status, f"line {row.line}: {known}", known.param, known.code)
        told = {"code": known.code or body["error"]["type"], "message": body["error"]["message"]}
        return self._line(row, known.status, body, told, samples)

    def _line(self, row: Carried, status: int, body: Any, error: Any, samples: list[Line]) -> Line:
        name = self._name(row)
        return {
            "line": row.line,
            "id": f"batch_req_{name}",
            "custom_id": row.id,
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
            "error": error,
            "samples": samples,
            "version": VERSION,
        }


def _carried(entry: Entry) -> Carried:
    return Carried(entry.line, entry.fields.get("custom_id"), {})
