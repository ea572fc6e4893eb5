// The HTTP client for the server that serves this page.

async function sendRequest(path, body, signal) {
  const postOptions = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, { ...(body ? postOptions : {}), signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server is unreachable. Is minigpt serve still running?");
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export const fetchJson = async (path, body) => (await sendRequest(path, body)).json();

/** Yield the chunks of a streamed completion. */
export async function* streamCompletion(body, signal) {
  const response = await sendRequest("v1/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let result = await reader.read(); !result.done; result = await reader.read()) {
    const events = (buffer + result.value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
}

/** Return a function that runs `task` serially. Calls made while it runs are coalesced into one further run. */
export function coalesceCalls(task, onError) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    while (isPending) {
      isPending = false;
      await task().catch(onError);
    }
    isRunning = false;
  };
}
