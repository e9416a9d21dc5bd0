"""A scripted Ollama with several models, and room for only some of them.

Usage: python -m tests.support.swapping_server PORT LOAD_SECONDS TOKEN_SECONDS MODEL...

Requests are served in the order of their arrival, and a model is pushed out once nothing runs. Each
model gives `answer_of` its name, or makes embeddings if its name has "embed". Loading one with
"broken" in its name fails.
"""

import contextlib
import json
import sys
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTEXT = 8192
WORDS = 12


def answer_of(model):
    return "".join(_words(model))


def _words(model):
    return [f"{' ' * (n > 0)}{model}/{n}" for n in range(WORDS)]


class SwappingServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, *models, room=1, load_seconds=0.1, token_seconds=0.0, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {name: {"digest": f"digest of {name}"} for name in models}
        self.load_seconds, self.token_seconds = load_seconds, token_seconds
        self.loaded, self.loads = deque(maxlen=room), []
        self.running = self.most_at_once = 0
        self.log = lambda event: None
        self._queue, self._changed = deque(), threading.Condition()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Workers hang up on purpose."""

    @contextlib.contextmanager
    def turn(self, model):
        """Gives whether the model is loaded."""

        def is_next():
            fits = model in self.loaded or len(self.loaded) < self.loaded.maxlen
            return self._queue[0] is ticket and (fits or not self.running)

        with self._changed:
            self._queue.append(ticket := object())
            self._changed.wait_for(is_next)
            if model not in self.loaded:
                self.loads.append(model)
                self.log(f"loading {model}")
                time.sleep(self.load_seconds)
                if "broken" not in model:
                    self.loaded.append(model)
            self._queue.popleft()
            self.running += 1
            self.most_at_once = max(self.most_at_once, self.running)
            self._changed.notify_all()
        try:
            yield model in self.loaded
        finally:
            with self._changed:
                self.running -= 1
                self._changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        cards = [{"name": name} | card for name, card in list(self.server.models.items())]
        loaded = [c | {"context_length": CONTEXT} for c in cards if c["name"] in self.server.loaded]
        pages = {
            "/api/version": {"version": "0.24.0"},
            "/api/tags": {"models": cards},
            "/api/ps": {"models": loaded},
        }
        self._reply(200 if self.path in pages else 404, pages.get(self.path, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model = body.get("model")
        if model not in self.server.models or not self.path.startswith("/api/"):
            self._reply(404, {"error": "not found"})
        elif self.path == "/api/show":
            about = {"general.architecture": "llama", "llama.context_length": 4 * CONTEXT}
            can = ["embedding"] if "embed" in model else ["completion"]
            self._reply(200, {"model_info": about, "capabilities": can})
        else:
            with self.server.turn(model) as is_loaded:
                if not is_loaded:
                    self._reply(500, {"error": "llama runner process has terminated: signal: 9"})
                elif self.path == "/api/embed":
                    self._reply(200, {"embeddings": [[len(text), 1] for text in body["input"]]})
                elif body.get("messages") and not body.get("_debug_render_only"):
                    self._chat(model, body)
                else:
                    self._reply(200, {"done": True, "done_reason": "load"})

    def _chat(self, model, body):
        last, words = body["messages"][-1], _words(model)
        words = words[len(last["content"].split()) :] if last["role"] == "assistant" else words
        limit = body.get("options", {}).get("num_predict", WORDS)
        self.server.log("began")
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for word in words[:limit]:
            self._send_line(message={"content": word}, done=False)
            time.sleep(self.server.token_seconds)
        reason = "length" if limit < len(words) else "stop"
        counts = {"prompt_eval_count": 5, "eval_count": len(words[:limit])}
        self._send_line(message={"content": ""}, done=True, done_reason=reason, **counts)
        self.wfile.write(b"0\r\n\r\n")

    def _send_line(self, **fields):
        line = json.dumps(fields).encode() + b"\n"
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def _reply(self, status, page):
        data = json.dumps(page).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def main(port, load_seconds, token_seconds, *models):
    pace = {"load_seconds": float(load_seconds), "token_seconds": float(token_seconds)}
    server = SwappingServer(*models, port=int(port), **pace)
    server.log = lambda event: print(event, flush=True)
    server.log("listening")
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
