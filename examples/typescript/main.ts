// A customer signs up, runs a job on the trial, is refused the next one, and pays for it.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { ledger, ok } from "./ledger.js";

const DAY = 24 * 60 * 60;

async function signUp(tenant: string) {
  ok(await ledger.PATCH("/v1/budgets/{tenant}", { params: { path: { tenant } }, body: { prepaid: true } }));
  await grant(tenant, "10", "trial", 14 * DAY);
}

/** A payment that is reported twice has the same reference, and counts once. */
async function grant(tenant: string, amount: string, reference: string, expires?: number) {
  const balance = ok(await ledger.POST("/v1/grants", { body: { tenant, amount, reference, expires } }));
  console.log(`${reference}: granted ${amount}, so ${balance.available} is available`);
}

/** False if the customer cannot afford it. */
async function runJob(tenant: string, reference: string, estimate: string): Promise<boolean> {
  const reply = await ledger.POST("/v1/holds", { body: { tenant, amount: estimate, ttl: 60, reference } });
  if (reply.error?.code === "over_budget") {
    console.log(`${reference}: refused, with ${reply.error.available} available`);
    return false;
  }
  const params = { path: { id: ok(reply).id } };
  console.log(`${reference}: holding ${estimate}`);

  // If this process dies, the renewals stop, and the daemon frees the credit.
  const actual = await transcode(async () => ok(await ledger.POST("/v1/holds/{id}/heartbeat", { params })));
  const hold = ok(await ledger.POST("/v1/holds/{id}/settle", { params, body: { actual } }));
  console.log(`${reference}: charged ${hold.charged}`);
  return true;
}

/** Stands in for real work. It returns its cost as a string, since money must not pass through a float. */
async function transcode(afterEachPart: () => Promise<unknown>): Promise<string> {
  for (let part = 0; part < 3; part++) {
    await sleep(100);
    await afterEachPart();
  }
  return "6.25";
}

const customer = `acct:${randomUUID()}`;
await signUp(customer);
await runJob(customer, "job-1", "8");
if (!(await runJob(customer, "job-2", "8"))) {
  await grant(customer, "50", "payment-81");
  await runJob(customer, "job-2", "8");
}
