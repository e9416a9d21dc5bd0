import { call, chunks } from "./client.js";
import { byId, element } from "./dom.js";

// A question that fails with one of these would fail every later one too, so it is handed back.
const REFUSALS = ["invalid_request", "context_length_exceeded", "request_entity_too_large", "crashes_servers"];

const transcript = byId("transcript");
const box = byId("question");
let messages = [];
let answering = null; // An AbortController, while an answer streams.

export function offerModels(names) {
  const select = byId("model");
  const chosen = select.value;
  // The chosen model stays while its workers restart, so that no question goes to another.
  const offered = !chosen || names.includes(chosen) ? names : [...names, chosen];
  if (offered.join("\n") !== [...select.options].map((option) => option.value).join("\n")) {
    select.replaceChildren(...offered.map((name) => new Option(name, name, false, name === chosen)));
  }
  box.placeholder = offered.length ? "Ask something" : "No model that chats has a worker";
}

function clear() {
  answering?.abort();
  messages = [];
  transcript.replaceChildren();
}

export function forgetChat() {
  clear();
  box.value = "";
  byId("model").replaceChildren();
}

function followingTheEnd(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

// One answer in the transcript, with a line below it that says where it is and how it ended.
class Answer {
  reasoning = element("div", "reasoning");
  text = element("div", "text");
  footer = element("small", "quiet");
  node = element("div", "message assistant", this.reasoning, this.text, this.footer);
  workers = [];
  notes = [];

  place(worker) {
    if (worker !== null && worker !== this.workers.at(-1)) this.workers.push(worker);
    const waiting = this.workers.length ? "interrupted, waiting for a worker" : "queued";
    this.describe(worker === null && waiting);
  }

  take({ choices: [{ delta, finish_reason }], truncated, aux_info }) {
    followingTheEnd(() => {
      if (delta.reasoning_content) this.reasoning.append(delta.reasoning_content);
      if (delta.content) this.text.append(delta.content);
    });
    if (truncated) this.notes.push("the conversation was shortened to fit");
    if (finish_reason === "length") this.notes.push("cut off at the length limit");
    if (aux_info?.output_len) {
      const firstToken = Math.round(aux_info.first_token_cost_time ?? aux_info.cost_time);
      this.notes.push(`${aux_info.output_len} tokens, the first after ${firstToken} ms`);
    }
  }

  describe(state) {
    const earlier = this.workers.slice(0, -1).join(", ");
    const parts = [this.workers.at(-1), earlier && `moved from ${earlier}`, state, ...this.notes];
    followingTheEnd(() => (this.footer.textContent = parts.filter(Boolean).join(" · ")));
  }
}

async function stream(conversation, answer) {
  const request = { model: byId("model").value, messages: conversation, stream: true, truncate: true };
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "X-Show-Placement": "1" },
    body: JSON.stringify(request),
    signal: answering.signal,
  });
  for await (const chunk of chunks(response, (worker) => answer.place(worker))) answer.take(chunk);
}

// Some templates insist that the roles alternate, so a question with no answer joins the next one.
function withQuestion(conversation, question) {
  const last = conversation.at(-1);
  if (last?.role !== "user") return [...conversation, { role: "user", content: question }];
  return [...conversation.slice(0, -1), { role: "user", content: `${last.content}\n\n${question}` }];
}

// The model is sent what the transcript shows.
async function ask(question) {
  const [bubble, answer] = [element("div", "message user", question), new Answer()];
  transcript.append(bubble, answer.node);
  transcript.scrollTop = transcript.scrollHeight;

  const before = messages;
  const asked = (messages = withQuestion(before, question));
  let isRefused = false;
  setAnswering(new AbortController());
  try {
    await stream(asked, answer);
  } catch (error) {
    if (answering.signal.aborted) answer.notes.push("stopped");
    else answer.footer.before(element("div", "error", error.message));
    isRefused = REFUSALS.includes(error.code) && !answer.text.textContent;
  }
  answer.describe();
  setAnswering(null);
  if (messages !== asked) return; // It was cleared meanwhile.
  if (answer.text.textContent) messages.push({ role: "assistant", content: answer.text.textContent });
  if (isRefused) {
    messages = before;
    bubble.remove();
    box.value = `${question}\n${box.value}`.trim();
  }
}

// Stop has a place of its own, or the second half of a double click on Send would hit it.
function setAnswering(controller) {
  answering = controller;
  if (!controller && document.activeElement === byId("stop")) box.focus();
  byId("send").ariaDisabled = String(controller !== null);
  byId("stop").disabled = controller === null;
}

byId("chat-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = box.value.trim();
  if (question && !answering && byId("model").value) {
    box.value = "";
    ask(question);
  }
  box.focus();
});
box.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("chat-form").requestSubmit();
  }
});
byId("stop").addEventListener("click", () => {
  answering?.abort();
  box.focus();
});
byId("clear").addEventListener("click", () => {
  clear();
  box.focus();
});
