// A typed client for holdkeeper's HTTP API.

import { setTimeout as sleep } from "node:timers/promises";
import createClient from "openapi-fetch";
import type { components, paths } from "./openapi.js";

type Problem = components["schemas"]["Problem"];

const MOST_ATTEMPTS = 60;

export const ledger = createClient<paths>({
  baseUrl: setting("HOLDKEEPER_API"),
  headers: { Authorization: `Bearer ${setting("HOLDKEEPER_KEY")}` },
  fetch: fetchUntilAnswered,
});

/** The body of a reply that must be a success. */
export function ok<T>({ data, error, response }: { data?: T; error?: Problem; response: Response }): T {
  if (data === undefined) throw new Error(`${response.status} from ${response.url}: ${error?.detail}`);
  return data;
}

/** After a 503, a timeout or a lost connection the outcome is unknown. Sending the same request again is safe. */
async function fetchUntilAnswered(request: Request): Promise<Response> {
  for (let attempt = 1; ; attempt++) {
    const reply = await fetch(request.clone(), { signal: AbortSignal.timeout(15_000) }).catch((error: Error) => error);
    const isLost = reply instanceof Error;
    if (!isLost && reply.status !== 503) return reply;

    const cause = isLost ? reply.message : `503 ${await reply.text()}`;
    if (attempt === MOST_ATTEMPTS) throw new Error(`No answer from ${request.url}: ${cause}`);
    const seconds = isLost ? 1 : Number(reply.headers.get("Retry-After") ?? 1);
    console.warn(`Repeating in ${seconds} s, after: ${cause}`);
    await sleep(seconds * 1000);
  }
}

function setting(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`Set ${name}, as in README.md.`);
  return value;
}
