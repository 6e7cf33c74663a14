// Requests to the server's OpenAI-compatible API.

import { readValue, writeValue } from "./storage.js";

// A notebook passes its token in the fragment. The key lasts only as long as the tab.
let apiKey = readValue("sessionStorage", "key") ?? "";
const fragmentKey = new URLSearchParams(location.hash.slice(1)).get("key");
if (fragmentKey) {
  setApiKey(fragmentKey);
  history.replaceState(null, "", location.pathname);
}

export function setApiKey(key) {
  apiKey = key;
  writeValue("sessionStorage", "key", key);
}

export function hasApiKey() {
  return apiKey !== "";
}

/** Returns a successful response, or throws an error with `status` and the server's details. */
async function sendRequest(path, options = {}) {
  const headers = { "Content-Type": "application/json", "X-API-Key": apiKey };
  const response = await fetch(path, { headers, ...options }).catch((cause) => {
    throw new Error("The server is not reachable.", { cause });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The request failed with status ${response.status}.`;
  throw Object.assign(new Error(message), { ...body?.error, status: response.status });
}

export async function fetchModel() {
  return (await (await sendRequest("v1/models")).json()).data[0];
}

/** Yields the `text`, `calculatorSpans`, `finishReason`, `usage` and `droppedCount` of each chunk. */
export async function* streamCompletion(path, parameters, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ ...parameters, ...streaming });
  const response = await sendRequest(path, { method: "POST", body, signal });
  const droppedCount = Number(response.headers.get("X-Dropped-Messages"));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply was complete.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Error(error.message);
      const text = choices[0]?.delta?.content ?? choices[0]?.text ?? "";
      const calculatorSpans = choices[0]?.calculator_spans ?? [];
      yield { text, calculatorSpans, finishReason: choices[0]?.finish_reason, usage, droppedCount };
    }
  }
}
