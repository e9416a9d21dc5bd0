"""How each kind of generation server describes itself and streams, quirks included."""

import json

LOGPROB = -0.25


class Speaker:
    """Speaks one answer. `token` returns an event or None; `end` returns the last events."""

    route = "/v1/completions"
    pages = {}

    def __init__(self, body, tokenizer):
        self.body = body
        added = tokenizer.get_added_tokens_decoder()
        self.special = {id_: token.content for id_, token in added.items() if token.special}
        self.eos_id = 2
        self.count = 0
        self.has_stopped = False

    @staticmethod
    def read(body):
        return body["prompt"], body["max_tokens"]


class Tgi(Speaker):
    route = "/generate_stream"

    @staticmethod
    def read(body):
        return body["inputs"], body["parameters"]["max_new_tokens"]

    def token(self, token_id, text):
        token = {"id": token_id, "text": text, "logprob": LOGPROB}
        top = [token] * self.body["parameters"].get("top_n_tokens", 0)
        return {"token": token | {"special": token_id in self.special}, "top_tokens": top}

    def end(self, reason):
        if reason == "length":
            return [{"details": {"finish_reason": "length"}}]
        last = self.token(self.eos_id, self.special[self.eos_id])
        return [last | {"details": {"finish_reason": "eos_token"}}]


class LlamaCpp(Speaker):
    route = "/completion"
    pages = {"/props": {"total_slots": 8, "default_generation_settings": {"n_ctx": 4096}}}

    @staticmethod
    def read(body):
        return body["prompt"], body["n_predict"]

    def token(self, token_id, text):
        self.count += 1
        if not text:
            return None
        if token_id in self.special and text not in self.body["preserved_tokens"]:
            text = ""
        event = {"content": text, "tokens": [token_id], "tokens_predicted": self.count}
        if alternatives := self.body.get("n_probs"):
            chosen = {"token": text, "logprob": LOGPROB}
            event["completion_probabilities"] = [chosen | {"top_logprobs": [chosen] * alternatives}]
        return event

    def end(self, reason):
        eos = [self.token(self.eos_id, self.special[self.eos_id])] if reason == "eos" else []
        stop_type = "eos" if eos else "limit"
        last = {"content": "", "stop": True, "stop_type": stop_type, "tokens_predicted": self.count}
        return [*eos, last]


class OpenAi(Speaker):
    pages = {"/v1/models": {"data": [{"id": "served-name", "owned_by": "somebody"}]}}
    last_words = (b"data: [DONE]\n\n",)

    def token(self, token_id, text):
        self.count += 1
        self.has_stopped = self.stops_at(token_id, text)
        if not text or token_id in self.special:
            return None
        return {"choices": [{"text": text, "logprobs": self.logprobs(text)}]}

    def stops_at(self, token_id, text):
        return text in self.body.get("stop", ())

    def logprobs(self, text):
        if self.body.get("logprobs") is None:
            return None
        return {"tokens": [text], "token_logprobs": [LOGPROB], "top_logprobs": [{text: LOGPROB}]}

    def end(self, reason):
        finish = {"text": "", "finish_reason": "stop" if reason == "eos" else reason}
        usage = {"completion_tokens": self.count + (reason == "eos")}
        return [{"choices": [finish]}, {"choices": [], "usage": usage}, *self.last_words]


class Vllm(OpenAi):
    pages = {
        "/v1/models": {"data": [{"id": "served-name", "owned_by": "vllm", "max_model_len": 4096}]}
    }

    def token(self, token_id, text):
        self.count += 1
        if token_id in self.special and self.body.get("skip_special_tokens", True):
            text = ""
        ids = [token_id] if self.body.get("return_token_ids") else None
        return {"choices": [{"text": text, "token_ids": ids, "logprobs": self.logprobs(text)}]}


class Transformers(OpenAi):
    pages = {"/v1/models": {"data": [{"id": "served-name", "status": {"value": "loaded"}}]}}
    last_words = ()

    def stops_at(self, token_id, text):
        return token_id in json.loads(self.body["generation_config"]).get("eos_token_id", ())


ALL = {
    "tgi": Tgi,
    "llamacpp": LlamaCpp,
    "vllm": Vllm,
    "transformers": Transformers,
    "openai": OpenAi,
}
