// The page as a whole: trouble, the fleet, some services in full, and the timeline.

const POLL_MS = { small: 250, large: 1000 };
const MAX_CARDS = 4;
const MAX_TROUBLE = 8;
// If more than this many servers of a service have the same finding, they share one line.
const MAX_ALIKE = 2;
// A fleet with one service and up to this many servers needs no overview, and a tile with more is wide.
const FEW_SERVERS = 12;
const CHANGES = {
  joined: ["good", () => "joined"],
  restarted: ["warn", () => "restarted"],
  draining: ["warn", () => "began to drain"],
  undrained: ["good", () => "admits again"],
  down: ["bad", ({ cause }) => `went down (${cause})`],
  stopped: ["", () => "stopped while drained"],
  recovered: ["good", () => "is up again"],
  left: ["", () => "left"],
  lost: ["bad", howItWent],
  gone: ["warn", howItWent],
  elected: ["good", () => "was elected"],
};

let cards = [];
let showsAllTrouble = false;

// The filter and the chosen service are in the address, so that a view can be sent to somebody.
const choice = (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "";
const link = (service, filter = choice("filter")) =>
  `#${new URLSearchParams(Object.entries({ service, filter }).filter(([, value]) => value))}`;

// Whether each word of the filter is in one of `texts`.
function filterOf(text) {
  const words = text.toLowerCase().split(/[\s,]+/).filter(Boolean);
  return (...texts) => words.every((word) => texts.some((text) => text?.toLowerCase().includes(word)));
}

function filtered(service, passes) {
  const own = [service.name, ...service.findings.map(({ label }) => label)];
  const matches = service.rows.filter(({ endpoint, name, zone, program, id, findings }) => {
    // Ids are mostly hexadecimal, so a short word would be found in many.
    const searchedId = choice("filter").trim().length >= 8 ? id : null;
    return passes(...own, endpoint, name, zone, program, searchedId, ...findings.map(({ label }) => label));
  });
  const hasListener = service.listeners.some(({ host, listen, version }) => passes(...own, host, listen, version));
  return matches.length || hasListener || passes(...own) ? [{ ...service, matches }] : [];
}

function troubleOf({ name, findings, matches }) {
  const ofServers = matches.flatMap((row) => row.findings.map((found) => ({ ...found, who: row.name })));
  const kindOf = ({ label }) => label.replace(/ at .*/, "");
  const lines = [...new Set(ofServers.map(kindOf))].flatMap((kind) => {
    const alike = ofServers.filter((found) => kindOf(found) === kind);
    const together = { mood: alike[0].mood, who: `${count(alike.length, "server")}:`, text: kind.replace("its", "their") };
    return alike.length > MAX_ALIKE ? [together] : alike;
  });
  return [...findings, ...lines].map((line) => ({ ...line, service: name }));
}

function showTrouble(shown) {
  const lines = worstFirst(shown.flatMap(troubleOf));
  byId("trouble").hidden = lines.length === 0;
  fill(byId("findings"), "finding", showsAllTrouble ? lines : lines.slice(0, MAX_TROUBLE), (line, part) => {
    put(part("a"), line.service).href = link(line.service);
    put(part("b"), line.who ?? "");
    put(part(".what"), line.text).dataset.mood = line.mood;
  });
  const more = put(byId("more-trouble"), showsAllTrouble ? "Show less" : `Show all ${lines.length}`);
  more.hidden = lines.length <= MAX_TROUBLE;
}

function showTile(service, part, tile) {
  const { name, mood, totals, servers, matches } = service;
  tile.href = link(name);
  tile.dataset.row = mood;
  tile.classList.toggle("wide", matches.length > FEW_SERVERS);
  tile.classList.toggle("widest", matches.length > 5 * FEW_SERVERS);
  put(part("bdi"), name).title = name;
  const isUnknown = totals.unknown > 0 && totals.unknown === servers.length;
  put(part(".quiet"), isUnknown ? "unknown" : `${number(totals.sessions)}${totals.unknown ? "+" : ""}`);
  put(part(".error"), service.findings.map(({ label }) => label).join(", "));
  const scale = scaleOf(servers).sessions || 1;
  fill(part(".cells"), "cell", matches, (row, _, cell) => {
    const held = row.connections === null ? "count unknown" : count(row.connections, "session");
    cell.className = row.isMissing || row.down ? "missing" : row.connections === null ? "unknown" : "";
    cell.dataset.mood = row.mood;
    cell.title = `${row.name}: ${row.findings.map(({ text }) => text).join("; ") || held}`;
    cell.style.setProperty("--value", `${Math.round((100 * (row.connections ?? 0)) / scale)}%`);
  });
}

function showEvent(event, part) {
  const [mood, describe] = CHANGES[event.change];
  put(part("time"), clock(event.at));
  put(part("b"), event.name);
  put(part(".what"), describe(event)).dataset.mood = mood;
  put(part("bdi"), services.length > 1 ? `in ${event.service}` : "");
}

function showFreshness(problem) {
  const age = Math.round((latest.now - latest.read_at + performance.now() - answeredAt) / 1000);
  const detail = latest.read_at === null ? "No data yet" : `This data is ${age} s old`;
  document.body.classList.toggle("stale", Boolean(problem));
  put(byId("freshness"), problem ? `${detail}: ${problem}` : "● Live");
}

function show() {
  const passes = filterOf(choice("filter"));
  const chosen = choice("service");
  const found = services.flatMap((service) => filtered(service, passes));
  const [alive, shown] = [services, found].map((list) => worstFirst(list.filter(({ isDead }) => !isDead)));
  const servers = sum(alive.map((service) => service.servers.length));
  put(byId("summary"), alive.length > 1 ? `${count(alive.length, "service")}, ${count(servers, "server")}` : "");

  showTrouble(chosen ? shown.filter(({ name }) => name === chosen) : shown);
  byId("fleet").hidden = shown.length === 0 || chosen !== "" || (alive.length < 2 && servers <= FEW_SERVERS);
  fill(byId("tiles"), "tile", byId("fleet").hidden ? [] : shown, showTile);
  byId("back").hidden = !chosen;
  byId("back").firstElementChild.href = link("");
  cards = chosen ? found.filter(({ name }) => name === chosen) : shown.slice(0, MAX_CARDS);
  fill(byId("services"), "service", cards, showCard);
  const others = chosen ? 0 : shown.length - cards.length;
  put(byId("others"), others ? `${count(others, "more service")}: choose one in the fleet above.` : "");

  const dead = chosen ? [] : found.filter(({ isDead }) => isDead);
  byId("dead").hidden = dead.length === 0;
  put(byId("dead").firstElementChild, `${count(dead.length, "service")} with no server and no listener`);
  fill(byId("dead").lastElementChild, "name", dead, ({ name }, part) => (put(part("a"), name).href = link(name)));
  const none = services.length ? "No server is running." : "No server has registered yet.";
  put(byId("nothing"), chosen || choice("filter") ? "Nothing matches." : none);
  byId("nothing").hidden = cards.length > 0 || latest.read_at === null;

  const told = events.filter(({ service, endpoint, change }) => (!chosen || service === chosen) && passes(service, endpoint, change));
  put(byId("calm"), events.length ? "Nothing matches." : "No server has joined or left since the dashboard started.");
  byId("calm").hidden = told.length > 0;
  fill(byId("timeline"), "event", told.toReversed(), showEvent);
}

byId("filter").value = choice("filter");
byId("filter").addEventListener("input", ({ target }) => location.replace(link(choice("service"), target.value)));
byId("more-trouble").addEventListener("click", () => {
  showsAllTrouble = !showsAllTrouble;
  show();
});
addEventListener("hashchange", () => {
  if (document.activeElement !== byId("filter")) {
    byId("filter").value = choice("filter");
    scrollTo(0, 0);
  }
  show();
});

for (;;) {
  const poll = () => pollFleet().then(() => pollCharts(cards.map(({ name }) => name)));
  const answered = await poll().then(() => true, () => false);
  showFreshness(answered ? latest.stale : "the dashboard does not answer");
  show();
  const pause = latest.period_ms > POLL_MS.small ? POLL_MS.large : POLL_MS.small;
  await new Promise((resolve) => setTimeout(resolve, pause));
  // A hidden tab draws no frame, so it waits here and downloads nothing.
  await new Promise(requestAnimationFrame);
}
