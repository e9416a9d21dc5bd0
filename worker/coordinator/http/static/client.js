// Calls to the coordinator. The client key lasts as long as the browser tab.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => Boolean(sessionStorage.getItem("key"));
export const setKey = (key) => sessionStorage.setItem("key", key.trim());

// A fragment never reaches a server or its logs. This also takes it out of the address bar.
export function takeKeyFromAddress() {
  const key = /^#key=(.+)/.exec(location.hash)?.[1];
  if (key) {
    history.replaceState(null, "", location.pathname);
    setKey(decodeURIComponent(key));
  }
}

export async function call(route, options) {
  // A header holds bytes, and the coordinator reads them as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

// Yields a stream's chunks, and throws unless the answer is whole.
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The stream ended before the answer did.");
}
