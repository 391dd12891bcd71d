"use strict";
const REFRESH_MS = 60_000;
const SOONEST_REFRESH_MS = 5_000;
const ANSWER_MS = 30_000;
const COPIED_MS = 2_000;
const main = document.querySelector("main");
const [button, message, progress, announcement] = ["save", "message", "progress", "announcement"].map(byId);
let timer;
let refreshes = 0;
let busy = false; // A round is being started or followed.
let failedRound = ""; // The id of the round whose failure the message reports.

function byId(id) {
  return document.getElementById(id);
}

function say(text, tone = "", round = "") {
  message.textContent = text;
  message.className = tone;
  failedRound = round;
}

// Requests

// Return the reply's text, or throw an error whose message is a sentence on what happened.
async function call(path, options = {}) {
  const url = new URL(path, location.href);
  url.username = url.password = ""; // fetch refuses them, and the browser remembers them anyway.
  const headers = { "X-Requested-With": "status-page" };
  let reply, text;
  try {
    reply = await fetch(url, { headers, signal: AbortSignal.timeout(ANSWER_MS), ...options });
    text = await reply.text();
  } catch {
    throw new Error("The coordinator does not answer.");
  }
  if (reply.ok) return text;
  if (reply.status === 401) throw new Error("The password is no longer accepted. Reload the page to sign in.");
  const isOurs = reply.headers.get("Content-Type")?.startsWith("application/problem+json");
  if (isOurs) throw new Error(`The coordinator says: ${JSON.parse(text).detail}.`);
  throw new Error(`The request failed with HTTP ${reply.status}.`);
}

// Refreshing

// Make `old` look like `fresh` with few changes, since a node that stays keeps its focus, selection and place.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) return updateText(old, fresh.data);
  const names = new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()]);
  for (const name of ["open", "hidden", "aria-expanded"]) names.delete(name); // These are the reader's choice.
  for (const name of names) {
    const value = fresh.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
  let next = old.firstChild;
  const dropUntil = (end) => {
    while (next !== end) [next] = [next.nextSibling, next.remove()];
  };
  for (const child of [...fresh.childNodes]) {
    let match = next;
    if (child.id) while (match && match.id !== child.id) match = match.nextSibling;
    else if (match?.id || match?.nodeName !== child.nodeName) match = null;
    if (match) {
      dropUntil(match);
      update(match, child);
      next = match.nextSibling;
    } else old.insertBefore(child, next);
  }
  dropUntil(null);
}

// Replace only the part that differs, so that a selection around it stays.
function updateText(node, text) {
  const old = node.data;
  if (old === text) return;
  const most = Math.min(old.length, text.length);
  let head = 0;
  let tail = 0;
  while (head < most && old[head] === text[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

async function refresh() {
  const number = ++refreshes;
  let page, problem;
  try {
    page = new DOMParser().parseFromString(await call(""), "text/html");
    if (!page.getElementById("verdict")) problem = "Another page has answered. Reload to see it.";
  } catch (error) {
    problem = error.message;
  }
  if (number !== refreshes) return; // A later refresh has begun, and knows better.
  if (problem) showStale(problem);
  else {
    update(main, page.querySelector("main"));
    update(byId("identity"), page.getElementById("identity"));
    document.title = page.title;
  }
  if (!busy && !(failedRound && !isHealed(failedRound))) say("");
  afterLoad();
}

// A tab that was left open must not go on saying "Protected" about a service that is gone.
function showStale(problem) {
  main.className = "stale";
  main.dataset.running = main.dataset.nextRun = "";
  byId("summary").className = "verdict unknown";
  byId("verdict").textContent = "Cannot tell";
  byId("meaning").textContent = `${problem} What follows is out of date.`;
  main.querySelector(".mark").textContent = "?";
  document.title = `Cannot tell · ${document.querySelector("h1").textContent}`;
}

// Whether none of a round's failed saves is still listed as open.
function isHealed(id) {
  return !main.querySelector(`[data-round="${CSS.escape(id)}"]:not([data-resolved])`);
}

// Follow a round that is running, and plan the next refresh: in a minute, or when a scheduled round begins.
function afterLoad() {
  const untilRun = main.dataset.nextRun ? main.dataset.nextRun * 1000 + 500 : REFRESH_MS;
  clearTimeout(timer);
  timer = setTimeout(refresh, Math.min(REFRESH_MS, Math.max(SOONEST_REFRESH_MS, untilRun)));
  if (main.dataset.running) follow(`v1/rounds/${encodeURIComponent(main.dataset.running)}`);
}

// Saving

function readableSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function progressRow({ node, total, received, stored, uploaded }) {
  const bar = element("progress", { ariaLabel: node });
  let text = "waiting";
  if (total || received) {
    const read = Math.min(1, received / (total || Infinity));
    bar.value = uploaded === null ? read : (read * (1 + Math.min(1, uploaded / (stored || 1)))) / 2;
    text = `read ${readableSize(received)} of ${readableSize(Math.max(total, received))}`;
    if (uploaded !== null) text += `, uploaded ${readableSize(uploaded)}`;
  }
  return element("li", {}, element("b", {}, node), " ", element("small", {}, text), bar);
}

function report(round) {
  const flawed = round.snapshots.filter((copy) => copy.error || !copy.quorum || copy.suspect);
  const total = round.snapshots.length;
  const saved = total - flawed.length;
  const done = `Saved ${saved} ${saved === 1 ? "copy" : "copies"}.`;
  const listed = main.querySelector(`[data-round="${CSS.escape(round.id)}"]`);
  if (round.gate?.status === "failed" && !flawed.some((copy) => copy.required)) {
    say(`${done} Their verification or hold failed: ${round.gate.errors[0] ?? "see the log"}`, "bad");
  } else if (!flawed.length) {
    if (round.status === "ok") say(done, "good");
    else say(`${done} The round ended as ${round.status}: see the log.`, "bad");
  } else if (listed && isHealed(round.id) && flawed.every((copy) => copy.error)) {
    say(`${done} ${flawed.length} failed at first, and good copies have been stored since.`, "warn");
  } else if (round.status === "ok") {
    say(`${done} ${flawed[0].store}, which is not required, failed.`, "warn", round.id);
  } else {
    const cause = flawed[0].error ?? flawed[0].suspect ?? "it may lack the latest writes";
    say(`${flawed.length} of ${total} copies are not good: ${cause}`, "bad", round.id);
  }
}

// Show the progress and then the result of the round that this request starts or names.
async function follow(path, options) {
  if (busy) return;
  busy = true;
  button.ariaDisabled = "true";
  say("Saving…");
  let round, problem;
  try {
    round = JSON.parse(await call(path, options));
    while (round.status === "running") {
      progress.replaceChildren(...round.progress.map(progressRow));
      round = JSON.parse(await call(`v1/rounds/${encodeURIComponent(round.id)}?wait=1`));
    }
  } catch (error) {
    problem = error.message;
  }
  await refresh(); // Also after an error: the verdict must not outlive the service.
  progress.replaceChildren();
  if (problem) say(`The save is not confirmed. ${problem}`, "bad");
  else report(round);
  busy = false;
  button.ariaDisabled = "false";
}

// Opening and copying

function toggle(opener) {
  const panel = byId(opener.getAttribute("aria-controls"));
  panel.hidden = !panel.hidden;
  opener.setAttribute("aria-expanded", !panel.hidden);
}

async function copy(copier) {
  const code = copier.previousElementSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Over plain HTTP there is no navigator.clipboard. If this fails too, the text is left selected.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  copier.textContent = copied ? "Copied" : "Selected";
  announcement.textContent = copied ? "Copied." : "Selected. Copy it with the keyboard or the menu.";
  setTimeout(() => {
    copier.textContent = "Copy";
    announcement.textContent = "";
  }, COPIED_MS);
}

main.addEventListener("click", (event) => {
  const pressed = event.target.closest("button");
  if (pressed?.hasAttribute("aria-controls")) toggle(pressed);
  else if (pressed?.hasAttribute("data-copy")) copy(pressed);
});
button.addEventListener("click", () => follow("v1/snapshots", { method: "POST", body: '{"wait": false}' }));
// Browsers slow or stop the timers of a tab that is out of sight.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
afterLoad();
