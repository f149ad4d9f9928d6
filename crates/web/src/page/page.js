// Polls the dashboard and shows what it says. Text from ZooKeeper only ever goes into `textContent`.

const POLL_MS = 250;
const LEAST_SPAN_MS = 30_000;
const MAX_EVENTS = 200;
const CHANGES = {
  joined: ["good", () => "joined"],
  restarted: ["warn", () => "restarted"],
  draining: ["warn", () => "began to drain"],
  undrained: ["good", () => "admits again"],
  left: ["", () => "left"],
  lost: ["bad", (event) => `was lost, last seen with ${count(event.connections, "session")}`],
  elected: ["good", () => "was elected"],
};

const byId = (id) => document.getElementById(id);
const stamp = (template) => byId(template).content.firstElementChild.cloneNode(true);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

let latest = { read_at: null, services: [] };
let answeredAt = performance.now();
let samples = [];
let events = [];
// By service, each endpoint's hue. Steps of the golden angle keep neighbours far apart.
const hues = new Map();

function hueOf(service, endpoint) {
  if (!hues.has(service)) hues.set(service, new Map());
  const known = hues.get(service);
  if (!known.has(endpoint)) known.set(endpoint, (250 + known.size * 137.5) % 360);
  return known.get(endpoint);
}

// Text that has not changed is left alone, so that it can be selected.
function put(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
  return element;
}

// Gives `parent` a child from `template` for each of `items`, reusing those that it has.
function fill(parent, template, items, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(stamp(template));
  items.forEach((item, index) => {
    const child = parent.children[index];
    show(item, (selector) => child.querySelector(selector), child);
  });
}

function showService(service, part) {
  const { service: name, servers, leader, standbys, error } = service;
  const sessions = servers.reduce((sum, server) => sum + server.connections, 0);
  put(part(".name"), name);
  put(part(".totals"), `${count(sessions, "session")} on ${count(servers.length, "server")}`);
  put(part(".error"), error ?? "");
  put(part(".standbys"), standbys.length ? `Standing by: ${standbys.join(", ")}` : "");

  const load = (server) => server.connections / server.weight;
  const highest = servers.reduce((most, server) => Math.max(most, load(server)), 0) || 1;
  fill(part("tbody"), "server", servers, (server, cell, row) => {
    const notes = [server.endpoint === leader && "leader", server.protocol !== "zklb/1" && server.protocol, server.tls && "TLS"];
    row.style.setProperty("--hue", hueOf(name, server.endpoint));
    put(cell(".endpoint"), server.endpoint).title = server.id;
    put(cell(".sessions"), server.connections.toLocaleString("en"));
    cell(".bar").style.width = `${(100 * load(server)) / highest}%`;
    put(cell(".cap"), server.max_connections?.toLocaleString("en") ?? "–");
    put(cell(".weight"), server.weight);
    put(cell(".zone"), server.zone ?? "–");
    const state = put(cell(".state"), [server.state, ...notes].filter(Boolean).join(", "));
    state.dataset.mood = server.state === "up" ? "good" : "warn";
  });
  drawChart(part("svg"), history(service));
}

function history({ service, servers }) {
  const lines = new Map();
  const add = (name, point) => {
    if (!lines.has(name)) lines.set(name, { name, hue: hueOf(service, name), points: [] });
    lines.get(name).points.push(point);
  };
  for (const { at, connections } of samples) {
    const counts = Object.hasOwn(connections, service) ? connections[service] : {};
    Object.entries(counts).forEach(([endpoint, value]) => add(endpoint, [at, value]));
  }
  servers.forEach((server) => add(server.endpoint, [latest.read_at, server.connections]));

  const to = Math.max(latest.now, latest.read_at);
  const from = Math.min(samples[0]?.at ?? to, to - LEAST_SPAN_MS);
  const losses = events.filter((event) => event.service === service && event.change === "lost");
  return { lines: [...lines.values()], losses: losses.map((event) => event.at), from, to };
}

function showEvent(event, part) {
  const [mood, describe] = CHANGES[event.change];
  put(part("time"), new Date(event.at).toLocaleTimeString("en-GB"));
  put(part("b"), event.endpoint);
  put(part(".what"), describe(event)).dataset.mood = mood;
  put(part("bdi"), latest.services.length > 1 ? event.service : "");
}

function showFreshness(problem) {
  const age = Math.round((latest.now - latest.read_at + performance.now() - answeredAt) / 1000);
  const detail = latest.read_at === null ? "No data yet" : `This data is ${age} s old`;
  document.body.classList.toggle("stale", Boolean(problem));
  put(byId("freshness"), problem ? `${detail}: ${problem}` : "● Live");
}

async function poll() {
  const signal = AbortSignal.timeout(5000);
  latest = await (await fetch(`update?after=${latest.read_at ?? 0}`, { signal })).json();
  answeredAt = performance.now();
  samples = [...samples, ...latest.samples].filter(({ at }) => at >= latest.now - latest.span_ms);
  events = [...events, ...latest.events].slice(-MAX_EVENTS);
}

for (;;) {
  const answered = await poll().then(() => true, () => false);
  showFreshness(answered ? latest.stale : "the dashboard does not answer");
  byId("nothing").hidden = latest.services.length > 0 || latest.read_at === null;
  byId("calm").hidden = events.length > 0;
  fill(byId("services"), "service", latest.services, showService);
  fill(byId("timeline"), "event", events.toReversed(), showEvent);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
