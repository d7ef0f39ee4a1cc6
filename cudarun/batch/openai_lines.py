"""Answers a line of OpenAI's Batch API as the server answers its body, in the shape of OpenAI's output."""

import json
from typing import Any

from cudarun.batch.tasks import Task
from cudarun.checks import brief, check_choice
from cudarun.errors import RequestError
from cudarun.json_input import Json
from cudarun.keywords import check_keywords
from cudarun.openai_api.errors import Refusal, error_body, status_of
from cudarun.openai_api.options import ApiOptions
from cudarun.openai_api.queries import Compiling, Query, read_chat, read_completion, read_response
from cudarun.openai_api.replies import Reply
from cudarun.openai_api.responses import ResponsesReply
from cudarun.session import Session
from cudarun.text.chat import with_date

_KEYS = ("custom_id", "method", "url", "body")
_READERS = {
    "/v1/chat/completions": read_chat,
    "/v1/completions": read_completion,
    "/v1/responses": read_response,
}


class OpenAiLines:
    def __init__(
        self, session: Session, options: ApiOptions, sampling_flags: list[str], date: str | None
    ) -> None:
        """`sampling_flags` names those that the job was given. `date` is for a template that reads one."""
        self._session, self._options, self._date = session, options, date
        # A prediction changes no row, so a job may gain or lose it when it resumes.
        self._sampling_flags = [name for name in sampling_flags if name != "prediction"]

    def task(self, record: dict[str, Any], row_id: str, seed: int) -> Task[Json]:
        """`seed` is for a body that has none."""

        def row(status: int, body: Json) -> Json:
            fault = body["error"] if status != 200 else None
            return {
                "id": f"batch_req_{row_id}",
                "custom_id": record_id,
                "response": {"status_code": status, "request_id": f"req_{row_id}", "body": body},
                "error": fault and {"code": fault["code"] or fault["type"], "message": fault["message"]},
            }

        def failed(error: BaseException) -> Json:
            return row(status_of(error), json.loads(error_body(error)))

        def answered() -> Json:
            if errors := [request.error for request in query.requests if request.error]:
                return failed(errors[0])
            reply = ResponsesReply(query) if query.kind == "response" else Reply(query)
            return row(200, json.loads("".join(reply.whole())))

        record_id = record.get("custom_id")
        try:
            query = self._query(record, seed)
        except RequestError as error:
            return Task([], failed(error).copy)
        return Task(query.requests, answered)

    def _query(self, record: dict[str, Any], seed: int) -> Query:
        check_keywords(record, _KEYS)
        if not isinstance(record.get("custom_id"), str):
            raise RequestError(f"custom_id must be a string, not {brief(record.get('custom_id'))}")
        check_choice("method", record.get("method", "POST"), ["POST"])
        read = _READERS[check_choice("url", record.get("url"), list(_READERS))]
        if not isinstance(body := record.get("body"), dict):
            raise RequestError(f"body must be a JSON object, not {brief(body)}")
        self._check_against_job(body)
        body = body | ({"seed": seed} if body.get("seed") is None else {})
        if self._date and read is not read_completion:
            body["chat_template_kwargs"] = with_date(body.get("chat_template_kwargs"), self._date)
        parsed = read(self._session, self._options, json.dumps(body).encode())
        query = parsed.finish() if isinstance(parsed, Compiling) else parsed
        if query.stream:
            raise Refusal("a batch cannot stream; leave stream out", param="stream")
        return query

    def _check_against_job(self, body: Json) -> None:
        if self._sampling_flags:
            flag = "--" + self._sampling_flags[0].replace("_", "-")
            raise RequestError(f"{flag} does not apply to a line with a body; set it in the body instead")
        served = self._options.model_name(self._session)
        if body.get("model") not in (None, served):
            raise Refusal(
                f"the body's model is {brief(body['model'])}, and this job runs {served!r}; change it, or "
                "give its name as --served-model-name",
                404,
                "model",
            )
