// One service in full: its servers, its listeners and its chart.

const LEAST_SPAN_MS = 30_000;
const MAX_ROWS = 100;
// The lines that the dashboard sends in place of those of many servers, with their hues.
const SUMMARY = new Map([["most", 50], ["median", 250], ["fewest", 165]]);

function describeTotals({ sessions, unknown, traffic }, servers) {
  const some = unknown ? `${count(sessions, "session")} or more` : count(sessions, "session");
  const held = `${unknown > 0 && unknown === servers ? "unknown sessions" : some} on ${count(servers, "server")}`;
  return traffic === null ? held : `${held}, ${bytesPerSecond(traffic)}`;
}

function describeWork({ work, work_unit: unit }) {
  if (work === undefined) return unit ? "unknown" : "";
  return unit === "bytes" ? bytesPerSecond(work) : `${work.toFixed(work < 100 ? 3 : 0)}${unit === "busy" ? " busy" : ""}`;
}

// Steps of the golden angle keep neighbours far apart. A line keeps its hue for as long as it is charted.
function huesOf(chart) {
  const hues = new Map([...(chart.hues ?? [])].filter(([name]) => chart.lines.has(name)));
  for (const name of [...chart.lines.keys()].filter((name) => !hues.has(name))) {
    chart.steps = (chart.steps ?? -1) + 1;
    hues.set(name, SUMMARY.get(name) ?? (250 + chart.steps * 137.5) % 360);
  }
  return (chart.hues = hues);
}

function showBar(track, value, mark, full) {
  track.hidden = value == null;
  track.style.setProperty("--value", `${(100 * (value ?? 0)) / (full || 1)}%`);
  track.style.setProperty("--mark", `${(100 * (mark ?? 0)) / (full || 1)}%`);
  track.classList.toggle("marked", mark > 0);
}

// The values that a full bar stands for. The bars of level servers end halfway, which leaves room to see one that is
// over.
function scaleOf(servers) {
  const of = (key) => servers.map((server) => server[key]);
  const traffic = of("traffic").filter((bytes) => bytes !== null);
  return {
    sessions: Math.max(highest(of("connections")), 2 * highest(of("share"))),
    traffic: Math.max(highest(traffic), (2 * sum(traffic)) / (traffic.length || 1)),
  };
}

function showRow(row, service, scale, hues, cell, element) {
  const { endpoint, connections, traffic, isMissing, findings } = row;
  element.className = isMissing ? "missing" : row.down && !row.down.draining ? "down" : "";
  element.dataset.row = row.mood;
  element.style.setProperty("--hue", hues.get(endpoint) ?? 250);
  cell(".swatch").hidden = !hues.has(endpoint);
  put(cell(".endpoint"), row.name).title = row.id ?? "";
  put(cell(".sessions"), isMissing ? "" : connections === null ? "unknown" : number(connections));
  showBar(cell(".share .track"), connections, row.share, scale.sessions);
  const percent = (100 * connections) / service.totals.sessions;
  put(cell(".percent"), connections != null && percent >= 0 ? `${percent.toFixed(percent < 9.95 ? 1 : 0)}%` : "");
  put(cell(".work"), describeWork(row));
  put(cell(".bytes"), traffic == null ? "" : bytesPerSecond(traffic));
  showBar(cell(".traffic .track"), traffic, 0, scale.traffic);
  put(cell(".cap"), row.max_connections == null ? "" : number(row.max_connections));
  put(cell(".weight"), row.weight ?? "");
  put(cell(".zone"), row.zone ?? "").title = row.zone ?? "";
  const notes = [
    ...(findings.length ? findings.map(({ label }) => label) : ["up"]),
    row.state === "up" && row.ramp < 100 && `warming ${row.ramp}%`,
    row.role,
    endpoint === service.leader && "leader",
    row.kind && (row.name === endpoint ? row.kind : `${row.kind} at ${endpoint}`),
    row.tls && "TLS",
  ];
  put(cell(".state"), notes.filter(Boolean).join(", ")).dataset.mood = row.mood;
}

function showListeners(details, listeners) {
  const versions = new Set(listeners.map(({ version }) => version ?? "an unknown version"));
  details.hidden = listeners.length === 0;
  put(details.querySelector("summary"), `${count(listeners.length, "listener")}, on ${[...versions].sort().join(" and ")}`);
  fill(details.querySelector("ul"), "listener", details.open ? listeners : [], (listener, _, item) => {
    const { host, listen, version, admin } = listener;
    const parts = [host ?? "unknown host", listen && `listens on ${listen}`, admin && `admin ${admin}`, version];
    put(item, parts.filter(Boolean).join(", "));
  });
}

function showChart(part, name, chart, hues) {
  const lines = [...chart.lines].map(([name, points]) => ({ name, hue: hues.get(name), points }));
  part("figure").hidden = lines.length === 0;
  const legend = lines.filter((line) => SUMMARY.has(line.name));
  fill(part("figcaption"), "legend", legend, (line, cell, item) => {
    item.style.setProperty("--hue", line.hue);
    put(cell("span"), line.name);
  });
  const to = Math.max(latest.now, latest.read_at);
  const from = Math.min(to - LEAST_SPAN_MS, ...lines.map(({ points }) => points[0][0]));
  const losses = events.filter((event) => event.service === name && event.change === "lost");
  const maxGap = 3 * Math.max(latest.period_ms, 1000);
  drawChart(part("svg"), { lines, losses: losses.map((event) => event.at), from, to, maxGap });
}

// `service.matches` are the rows that pass the filter.
function showCard(service, part, card) {
  const { name, servers, totals, standbys, findings, matches } = service;
  const chart = charts.get(name) ?? { lines: new Map() };
  const hues = huesOf(chart);
  const scale = scaleOf(servers);
  card.classList.toggle("by-count", !servers.some((server) => server.work_unit));
  card.classList.toggle("unmeasured", totals.traffic === null);
  put(part(".name"), name);
  const down = servers.filter(({ state }) => state === "down").length;
  put(part(".totals"), describeTotals(totals, servers.length) + (down ? `, ${number(down)} down` : ""));
  put(part(".error"), findings.map(({ text }) => `It ${text}.`).join(" "));
  part("table").hidden = matches.length === 0;
  fill(part("tbody"), "server", worstFirst(matches).slice(0, MAX_ROWS), (row, cell, element) => {
    showRow(row, service, scale, hues, cell, element);
  });
  put(part(".more"), matches.length > MAX_ROWS ? `The filter finds the other ${number(matches.length - MAX_ROWS)}.` : "");
  put(part(".standbys"), standbys.length ? `Standing by: ${standbys.join(", ")}` : "");
  showListeners(part("details"), service.listeners);
  showChart(part, name, chart, hues);
}
