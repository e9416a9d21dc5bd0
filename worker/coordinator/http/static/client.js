// Calls to the coordinator. The client key lasts as long as the browser tab.

export class ApiError extends Error {
  constructor(error, status) {
    super(error?.message ?? `HTTP ${status}`);
    this.code = error?.code;
    this.status = status;
  }
}

export const TIMEOUT_MS = 5000;

// Where the coordinator is, with the path of any proxy in front of it.
export const baseUrl = new URL(".", location.href).href.replace(/\/$/, "");

export const hasKey = () => Boolean(sessionStorage.getItem("key"));
// No header can hold a control character.
export const setKey = (key) => sessionStorage.setItem("key", key.replace(/\p{Cc}/gu, "").trim());

// A fragment never reaches a server or its logs. This also takes it out of the address bar.
// Returns whether there was a key.
export function takeKeyFromAddress() {
  const key = /^#key=(.+)/.exec(location.hash)?.[1];
  if (!key) return false;
  history.replaceState(null, "", location.pathname);
  try {
    setKey(decodeURIComponent(key));
  } catch {
    setKey(key); // It was typed as it is, like "50%off".
  }
  return true;
}

export async function call(route, options = {}) {
  // A header holds bytes, and the coordinator reads them as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json", ...options.headers };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error, response.status);
}

// Yields a stream's chunks, and throws unless the answer is whole. `onPlaced` is told the name of
// each worker that gets the job, and null while the job waits.
export async function* chunks(response, onPlaced) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith(": worker ")) onPlaced(JSON.parse(line.slice(": worker ".length)));
      if (!line.startsWith("data: ")) continue;
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The stream ended before the answer did.");
}
