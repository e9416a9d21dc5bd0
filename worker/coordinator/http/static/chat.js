import { call, chunks } from "./client.js";
import { byId, element } from "./dom.js";

const transcript = byId("transcript");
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
}

function followingTheEnd(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

async function streamAnswer(conversation, reasoning, text, notes) {
  const request = { model: byId("model").value, messages: conversation, stream: true, truncate: true };
  const options = { method: "POST", body: JSON.stringify(request), signal: answering.signal };
  const response = await call("v1/chat/completions", options);
  notes.push(response.headers.get("X-Worker-Name"));
  for await (const { choices, truncated, aux_info } of chunks(response)) {
    const [{ delta, finish_reason }] = choices;
    followingTheEnd(() => {
      if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
      if (delta.content) text.append(delta.content);
    });
    if (truncated) notes.push("the conversation was shortened to fit");
    if (finish_reason === "length") notes.push("cut off at the length limit");
    if (aux_info?.output_len) {
      const firstToken = Math.round(aux_info.first_token_cost_time ?? aux_info.cost_time);
      notes.push(`${aux_info.output_len} tokens, the first after ${firstToken} ms`);
    }
  }
}

async function ask(question) {
  const [reasoning, text] = [element("div", "reasoning"), element("div", "text")];
  const answer = element("div", "message assistant", reasoning, text);
  transcript.append(element("div", "message user", question), answer);
  transcript.scrollTop = transcript.scrollHeight;

  const history = messages; // Clear replaces `messages`, and this turn must not reach the new one.
  const turn = { role: "user", content: question };
  const notes = [];
  setAnswering(new AbortController());
  try {
    await streamAnswer([...history, turn], reasoning, text, notes);
  } catch (error) {
    if (answering.signal.aborted) notes.push("stopped");
    else answer.append(element("div", "error", error.message));
  }
  if (text.textContent) history.push(turn, { role: "assistant", content: text.textContent });
  followingTheEnd(() => answer.append(element("small", "quiet", notes.filter(Boolean).join(" · "))));
  setAnswering(null);
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

byId("chat-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value.trim();
  if (question && !answering) {
    byId("question").value = "";
    ask(question);
  }
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("chat-form").requestSubmit();
  }
});
byId("stop").addEventListener("click", () => answering?.abort());
byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  transcript.replaceChildren();
});
