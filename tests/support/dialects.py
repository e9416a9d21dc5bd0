"""How each kind of generation server describes itself and streams, quirks included."""

import base64
import json
import struct

LOGPROB = -0.25
PROMPT_TOKENS = 70  # What a chat or embedding route counts.
CACHED_TOKENS = 3


def event(payload):
    return b"data: " + json.dumps(payload).encode() + b"\n\n"


class Speaker:
    """Speaks one answer. `token` returns an event or None; `end` returns the last events.

    The attributes are facts about the real server, which the contract suite holds its dialect to.
    """

    route = "/v1/completions"
    chat_route = "/v1/chat/completions"
    embedding_route = "/v1/embeddings"
    pages = {}  # They answer GET and POST.
    frame = staticmethod(event)
    takes = {}  # What it calls each optional sampling field that it has.
    seed = -2  # 2**64 - 2, in its range.
    needed = {}  # What has to be sent beside a temperature.
    neutral = {}  # What Open-Assistant's frames need, because its own default is not neutral.
    has_logprobs = True
    has_echo = False
    takes_ids = True
    reports_cache = False
    keeps_connections = True

    def __init__(self, body, tokenizer):
        self.body = body
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = {id_: token.content for id_, token in added.items() if token.special}
        self.eos_id = 2
        self.count = 0
        self.calls = 0
        self.has_stopped = False

    @staticmethod
    def read(body):
        return body["prompt"], body["max_tokens"]

    def chat_token(self, text, is_reasoning=False):
        self.count += 1
        field = "reasoning_content" if is_reasoning else "content"
        return {"choices": [{"delta": {field: text}}]}

    def chat_call(self, name, arguments):
        self.count += 3
        self.calls += 1
        parts = [{"name": name}, {"arguments": arguments[:5]}, {"arguments": arguments[5:]}]
        calls = [{"index": self.calls - 1, "function": part} for part in parts]
        return [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]

    def chat_end(self, reason):
        finish = reason if reason != "eos" else "tool_calls" if self.calls else "stop"
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": self.count}
        return [
            {"choices": [{"delta": {}, "finish_reason": finish}]},
            {"choices": [], "usage": usage},
        ]

    def embeddings(self, vectors):
        if self.body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
        rows = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"data": rows[::-1], "usage": {"prompt_tokens": PROMPT_TOKENS}}


def same(*names):
    return {name: name for name in names}


class Tgi(Speaker):
    route = "/generate_stream"
    embedding_route = None
    takes = same("top_k", "typical_p", "repetition_penalty")
    seed, needed = 2**64 - 2, {"do_sample": True}
    takes_ids = False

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
    takes = same("top_k", "typical_p", "presence_penalty", "frequency_penalty", "min_p")
    takes |= same("ignore_eos", "logit_bias") | {"repetition_penalty": "repeat_penalty"}
    seed, neutral = 2**32 - 2, {"top_k": 0, "min_p": 0, "repeat_penalty": 1}
    reports_cache = True
    keeps_connections = False

    @staticmethod
    def read(body):
        return body["prompt"], body["n_predict"]

    @staticmethod
    def progress(is_chat):
        """Sent after each batch of the prompt."""
        report = {"prompt_progress": {"total": 9, "cache": 0, "processed": 4, "time_ms": 1}}
        if is_chat:
            delta = {"role": "assistant", "content": None}
            return event(report | {"choices": [{"delta": delta, "finish_reason": None}]})
        return event(report | {"content": "", "tokens": [0], "stop": False, "tokens_predicted": 0})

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
        return [*eos, last | {"timings": {"cache_n": CACHED_TOKENS}}]


class OpenAi(Speaker):
    pages = {"/v1/models": {"data": [{"id": "served-name", "owned_by": "somebody"}]}}
    takes = same("presence_penalty", "frequency_penalty", "logit_bias")
    needed = {"model": "served-name"}
    reports_cache = True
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
        if self.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": CACHED_TOKENS}
        return [{"choices": [finish]}, {"choices": [], "usage": usage}, *self.last_words]


class Vllm(OpenAi):
    pages = {
        "/v1/models": {"data": [{"id": "served-name", "owned_by": "vllm", "max_model_len": 4096}]}
    }
    takes = OpenAi.takes | same("top_k", "repetition_penalty", "min_p", "min_tokens", "ignore_eos")
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
    has_echo = True

    def token(self, token_id, text):
        self.count += 1
        if token_id in self.special and self.body.get("skip_special_tokens", True):
            text = ""
        ids = [token_id] if self.body.get("return_token_ids") else None
        logprobs = self.logprobs(self.label(token_id, text))
        if self.body.get("echo") and self.count == 1:
            text = self.echoed_text() + text
            labels = [self.label(id_, self.tokenizer.decode([id_])) for id_ in self.body["prompt"]]
            logprobs["tokens"][:0] = labels
            logprobs["token_logprobs"][:0] = [None] + [LOGPROB] * (len(labels) - 1)
            logprobs["top_logprobs"][:0] = [None] + [{label: LOGPROB} for label in labels[1:]]
        return {"choices": [{"text": text, "token_ids": ids, "logprobs": logprobs}]}

    def label(self, token_id, text):
        return f"token_id:{token_id}" if self.body.get("return_tokens_as_token_ids") else text

    def echoed_text(self):
        return ""  # It leaves the text out when it returns ids.


class Sglang(Vllm):
    pages = {
        "/v1/models": {
            "data": [{"id": "served-name", "owned_by": "sglang", "max_model_len": 4096}]
        },
        "/model_info": {"model_path": "served-name"},
        "/server_info": {"enable_deterministic_inference": True},
    }

    def label(self, token_id, text):
        return text

    def echoed_text(self):
        return self.tokenizer.decode(self.body["prompt"])


class Transformers(OpenAi):
    pages = {"/v1/models": {"data": [{"id": "served-name", "status": {"value": "loaded"}}]}}
    embedding_route = None
    takes = same("top_k", "typical_p", "repetition_penalty", "min_p")
    takes |= {"min_tokens": "min_new_tokens", "ignore_eos": "min_new_tokens"}
    seed, needed = 2**64 - 2, {"do_sample": True, "model": "served-name"}
    neutral = {"top_k": 0}
    has_logprobs = takes_ids = reports_cache = False
    last_words = ()

    def stops_at(self, token_id, text):
        return token_id in json.loads(self.body.get("generation_config", "{}")).get(
            "eos_token_id", ()
        )


class Ollama(Speaker):
    route, chat_route, embedding_route = "/api/generate", "/api/chat", "/api/embed"
    pages = {
        "/api/version": {"version": "0.24.0"},
        "/api/tags": {"models": [{"name": "served-name:latest", "digest": "c9e872b0"}]},
        "/api/ps": {"models": [{"name": "served-name:latest", "context_length": 4096}]},
        "/api/show": {
            "capabilities": ["completion", "tools"],
            "model_info": {"general.architecture": "llama", "llama.context_length": 8192},
        },
        "/v1/models": {"data": [{"id": "served-name:latest", "owned_by": "library"}]},
    }
    takes = same("top_k", "typical_p", "presence_penalty", "frequency_penalty", "min_p")
    takes |= {"repetition_penalty": "repeat_penalty"}
    seed = 2**32 - 2
    neutral = {"top_k": 0, "min_p": 0, "repeat_penalty": 1}
    needed = {"num_ctx": 4096}
    needed |= {"raw": True, "truncate": False, "shift": False, "think": False}
    takes_ids = False

    @staticmethod
    def frame(payload):
        return json.dumps(payload).encode() + b"\n"

    @staticmethod
    def read(body):
        return body["prompt"], body.get("options", {}).get("num_predict")

    def token(self, token_id, text):
        self.count += 1
        event = {"response": text, "done": False}
        if self.body.get("logprobs"):
            chosen = {"token": text, "logprob": LOGPROB}
            event["logprobs"] = [chosen | {"top_logprobs": [chosen] * self.body["top_logprobs"]}]
        return event if text else None

    def end(self, reason):
        self.count += reason == "eos"
        return self.chat_end(reason)

    def chat_token(self, text, is_reasoning=False):
        self.count += 1
        return {"message": {"thinking" if is_reasoning else "content": text}, "done": False}

    def chat_call(self, name, arguments):
        self.count += 3
        call = {"function": {"name": name, "arguments": json.loads(arguments)}}
        return [{"message": {"content": "", "tool_calls": [call]}, "done": False}]

    def chat_end(self, reason):
        counts = {"prompt_eval_count": PROMPT_TOKENS, "eval_count": self.count}
        return [{"done": True, "done_reason": "stop" if reason == "eos" else reason} | counts]

    def embeddings(self, vectors):
        return {"embeddings": vectors, "prompt_eval_count": PROMPT_TOKENS}


ALL = {
    "tgi": Tgi,
    "llamacpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": Sglang,
    "transformers": Transformers,
    "ollama": Ollama,
    "openai": OpenAi,
}
